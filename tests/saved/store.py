"""Run by an earlier release. It leaves every kind of stored message behind, and Redis keys."""

import sys

import unimq
from unimq.testing import Inbox, eventually

folder, delay = sys.argv[1], float(sys.argv[2])
assert unimq.__file__.startswith(folder), "this is not the earlier release"
headers = {"plain": "v", "unimq_attempt": "the user's own", "line\nfeed": "nul\0 🙂", "long": "x" * 7000}


def outgoing(id, **options):
    return unimq.Outgoing(b"\0\xff" + id.encode(), id=id, key="user.é", headers=headers, **options)


def judge(message):
    if message.id == "rejected":
        raise unimq.Reject("no such user")
    if message.id != "handled":
        raise ValueError("no good")


def store(target, source):
    with source.consume(inbox := Inbox(judge), retry=unimq.Retry(times=0)):
        target.publish_many([outgoing("handled"), outgoing("failed"), outgoing("rejected")])
        target.publish(outgoing("expired", ttl=0.001, delay=1))
        eventually(lambda: source.dead_letters.depth() == 3)
    with source.consume(inbox := Inbox(judge), retry=unimq.Retry(delay=delay)):
        target.publish(outgoing("retrying"))
        eventually(lambda: inbox.failures)
    target.publish_many([outgoing("queued", ttl=3600), outgoing("delayed", delay=delay)])
    target.publish(b"", id="empty")


with unimq.connect() as mq:
    queue, topic = mq.queue("jobs.v1"), mq.topic("signups.v1")
    store(queue, queue)
    store(topic, topic.group("sms.eu", keys=["#"]))
    mq.queue("steps", ordered=True).publish_many(unimq.Outgoing(n, order_key="k") for n in range(50))
