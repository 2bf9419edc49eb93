"""POP's requests: leasing messages, changing a lease, and acknowledging."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from unimq.port import steady_time
from unimq.record import Record, new_id, now_ms
from unimq_rocketmq import codec
from unimq_rocketmq.remoting import Channel, Code, Reply, Request, Status

_NEVER_LATE = 1 << 62


@dataclass(eq=False)
class Reader:
    """One consumer group, reading one topic on one master."""

    channel: Channel
    group: str
    topic: str
    master: str
    #: The broker drops a poll that is late by its own clock. It dates an undated one, but not 5.3 with ACLs.
    needs_date: bool = field(default=False, init=False)
    clock_ahead_ms: int | None = field(default=None, init=False)

    def pop(self, size: int, seconds: float, wait_ms: int, *, ordered: bool, queue: int = -1) -> Request:
        fields = {"consumerGroup": self.group, "topic": self.topic, "queueId": queue, "maxMsgNums": size}
        if not wait_ms or (self.needs_date and self.clock_ahead_ms is None):
            wait_ms, born = 0, _NEVER_LATE
        else:
            born = now_ms() + (self.clock_ahead_ms or 0) if self.needs_date else 0
        # Offsets are set, so initMode is a last resort.
        fields |= {"invisibleTime": int(seconds * 1000), "pollTime": wait_ms, "bornTime": born, "initMode": 0}
        if ordered:
            fields |= {"order": "true", "attemptId": new_id()}
        return self.channel.request(Code.POP, fields)

    def read_clock(self, reply: Reply) -> None:
        """From the reply to a poll. One that was dropped as late has no time in it."""
        popped_at = int(reply.fields.get("popTime", 0))
        self.needs_date |= reply.status == Status.POLL_EMPTY and not popped_at
        self.clock_ahead_ms = popped_at - now_ms() if popped_at else None

    def leases_in(self, reply: Reply) -> list["Lease"]:
        fields, now = reply.fields, steady_time()
        timing = _timing(reply)
        starts = {
            (origin, int(queue)): int(start) for origin, queue, start in _table(fields, "startOffsetInfo")
        }
        repeats = {place for _, place, count in _table(fields, "orderCountInfo") if count != "0"}
        leases = []
        for stored in codec.decode(reply.body):
            if stored.receipt:
                start, popped_at, length, revive_queue, origin = stored.receipt.split(" ")[:5]
                terms = int(start), int(popped_at), int(length), int(revive_queue)
            else:
                origin = "0" if stored.topic == self.topic else "2" if "+" in stored.topic else "1"
                terms = starts[origin, stored.queue], *timing
            again = stored.redelivered or bool(repeats and f"qo{stored.queue}%{stored.offset}" in repeats)
            leases.append(Lease(self, stored.record, again, origin, stored.queue, stored.offset, terms, now))
        return leases

    def acknowledgement(self, leases: Iterable["Lease"]) -> bytes:
        """The body of a `BATCH_ACK`."""
        batches: dict[tuple[str, int, tuple[int, int, int, int]], int] = {}
        for lease in leases:
            batch = lease.origin, lease.queue, lease.terms
            batches[batch] = batches.get(batch, 0) | 1 << lease.offset - lease.terms[0]
        acks = []
        for (origin, queue, (start, popped_at, length, revive_queue)), bits in batches.items():
            bit_set = base64.b64encode(bits.to_bytes((bits.bit_length() + 7) // 8, "little")).decode()
            place = {"c": self.group, "t": self.topic, "r": origin, "so": start, "q": queue}
            acks.append(place | {"rq": revive_queue, "pt": popped_at, "it": length, "b": bit_set})
        return json.dumps({"brokerName": self.master, "acks": acks}).encode()


@dataclass(slots=True, eq=False)
class Lease:
    reader: Reader
    record: Record
    redelivered: bool
    #: "0" for the topic itself, "1" or "2" for the topic of its lapsed messages.
    origin: str
    queue: int
    offset: int
    #: The first offset of its batch, the time, the length and the broker's own queue for this lease.
    terms: tuple[int, int, int, int]
    since: float
    renewal: Request | None = None
    acked: bool = False

    @property
    def topic(self) -> str:
        group, topic = self.reader.group, self.reader.topic
        return topic if self.origin == "0" else f"%RETRY%{group}{'_+'[self.origin == '2']}{topic}"

    def change(self, seconds: float) -> Request:
        reader = self.reader
        receipt = " ".join(map(str, (*self.terms, self.origin, reader.master, self.queue, self.offset)))
        fields = {"consumerGroup": reader.group, "topic": self.topic, "queueId": self.queue}
        fields |= {"offset": self.offset, "extraInfo": receipt, "invisibleTime": int(seconds * 1000)}
        return reader.channel.request(Code.CHANGE_LEASE, fields)

    def renewed(self, reply: Reply) -> None:
        # A renewed lease is a batch of one. Under its old start, an ack is taken and ignored.
        self.terms, self.since = (self.offset, *_timing(reply)), steady_time()


def _timing(reply: Reply) -> tuple[int, int, int]:
    return int(reply.fields["popTime"]), int(reply.fields["invisibleTime"]), int(reply.fields["reviveQid"])


def _table(fields: dict[str, str], name: str) -> list[list[str]]:
    return [row.split(" ") for row in (fields.get(name) or "").split(";") if row]
