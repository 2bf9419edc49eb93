"""The lock that ordered Java consumers take on a queue. It lapses a minute after it was last taken."""

import json
from typing import NamedTuple

from unimq_rocketmq import names
from unimq_rocketmq.chores import Steps
from unimq_rocketmq.remoting import Channel, Code


class Lock(NamedTuple):
    channel: Channel
    topic: str
    purpose: str
    #: Clients that give the same name share the lock.
    owner: str

    def take(self) -> Steps[bool]:
        [reply] = yield [self.channel.request(Code.LOCK, body=self._body())]
        return bool(json.loads(reply.ok().body).get("lockOKMQSet"))

    def release(self) -> Steps[None]:
        yield [self.channel.request(Code.UNLOCK, body=self._body())]

    def _body(self) -> bytes:
        # Not the source's own group: while that holds a lock, the broker diverts what is sent to its note.
        owner = {"consumerGroup": names.LOCK_GROUP, "clientId": self.owner, "onlyThisBroker": True}
        queue = {"topic": self.topic, "brokerName": self.purpose, "queueId": 0}
        return json.dumps(owner | {"mqSet": [queue]}).encode()
