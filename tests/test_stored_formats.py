"""What each earlier release stored on each real broker and in Redis is opened whole by this one."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from earlier_release import environment_for

import unimq
from unimq_contract.support import dead, listen
from unimq_pytest import shared_servers
from unimq_pytest.targets import isolate

RELEASES = {1: "3d0470e", 2: "87fdc41"}
DELAY = 8
HEADERS = {"plain": "v", "unimq_attempt": "the user's own", "line\nfeed": "nul\0 🙂", "long": "x" * 7000}


def assert_whole(message):
    expected = (b"\0\xff" + message.id.encode(), "user.é", HEADERS, "application/octet-stream")
    assert (message.body, message.key, message.headers, message.content_type) == expected


@pytest.mark.parametrize("broker", ["rabbitmq", "activemq", "rocketmq"])
def test_earlier_formats_are_opened(request, broker, tmp_path):
    servers = shared_servers(request.config)
    url, dedup = servers.url(broker), servers.url("redis")

    def store_and_open(format):
        own_url = isolate(url)[0]
        store(format, own_url, dedup, tmp_path / f"format {format}")
        assert_opens(format, own_url, dedup)

    # Side by side, since most of the time goes to waiting for the delay.
    with ThreadPoolExecutor() as pool:
        list(pool.map(store_and_open, RELEASES))


def store(format, url, dedup, folder):
    folder.mkdir()
    subprocess.run(
        [sys.executable, Path(__file__).parent / "saved/store.py", folder, str(DELAY)],
        env=environment_for(RELEASES[format], folder) | {"UNIMQ_URL": url, "UNIMQ_DEDUP_URL": dedup},
        check=True,
    )


def assert_opens(format, url, dedup):
    with unimq.connect(url, dedup=dedup) as mq:
        # By address and before any declaration, so these are found under the names that they were given.
        for path in ("jobs.v1", "signups.v1/sms.eu"):
            letters = mq.dead_letters(path).peek()
            assert {letter.id: (letter.reason, letter.error, letter.attempt) for letter in letters} == {
                "failed": ("failed", "ValueError: no good", 1),
                "rejected": ("rejected", "Reject: no such user", 1),
                "expired": ("expired", "Expired: its ttl passed before it could be handled", 1),
            }
            for letter in letters:
                assert_whole(letter)
                assert letter.published_at <= letter.failed_at

        queue, topic, waited = mq.queue("jobs.v1"), mq.topic("signups.v1"), []

        def note_wait(message):
            if message.id in ("delayed", "retrying"):
                waited.append(time.time() - message.published_at.timestamp())

        sources = [(queue, queue), (topic, topic.group("sms.eu"))]
        for (target, source), inbox in [(pair, listen(pair[1], note_wait)) for pair in sources]:
            assert source.dead_letters.replay() == 3
            target.publish_many(unimq.Outgoing(body, id="handled") for body in (b"\0\xffhandled", b"other"))
            # Format 1 kept nothing of the body, so any body under this ID passes for a copy.
            if format > 1:
                assert [(each.body, each.reason) for each in dead(source)] == [(b"other", "conflict")]
            inbox.wait(7)
            for _ in range(2):
                id = target.publish("marker")
                inbox.wait_for(lambda message, id=id: message.id == id)
            messages = [message for message in inbox.messages if message.body != b"marker"]
            assert sorted((message.id, message.attempt) for message in messages) == [
                *((id, 1) for id in ("delayed", "empty", "expired", "failed", "queued", "rejected")),
                ("retrying", 2),
            ]
            for message in messages:
                if message.id != "empty":
                    assert_whole(message)
            assert inbox.wait_for("").id == "empty"
        assert len(waited) == 4 and min(waited) >= DELAY

        steps = listen(mq.queue("steps", ordered=True), concurrency=4).wait(50)
        assert [(step.json(), step.order_key) for step in steps] == [(n, "k") for n in range(50)]
