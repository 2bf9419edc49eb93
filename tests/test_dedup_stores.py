"""What is particular to each store. The contract suite has what they share."""

import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import redis

import unimq
from unimq.dedup import ClaimState, open_store
from unimq.dedup.memory import MemoryStore
from unimq.testing import eventually, start
from unimq_contract.support import AT_ONCE, listen, until_marker
from unimq_contract.test_dedup_store import LONG, SHORT, claim
from unimq_memory.connection import MemoryConnection

MINE, BUSY, DONE = ClaimState


def test_the_memory_store_sheds_only_what_has_run_out():
    store = open_store("memory://sheds", 1)
    store.finish(b"kept", LONG)
    for number in range(10_000):
        claim(store, b"%d" % number, "a", 0)
    assert len(store._table.entries) < 2000
    assert claim(store, b"kept", "a") == DONE


def test_a_full_redis_takes_no_new_claim_but_renews_and_remembers():
    with start("redis") as server, closing(open_store(server.url, 2)) as store:
        store.claim([(b"held", "me")], 60)
        store.finish(b"done", 60)
        store._nodes.call("CONFIG", "SET", "maxmemory", 1)
        claims = [(b"held", "me"), (b"held", "you"), (b"done", "me")]
        assert store.claim(claims, 60) == [MINE, BUSY, DONE]
        with pytest.raises(unimq.Refused, match="maxmemory"):
            store.claim([(b"new", "me")], 60)


def test_redis_failures_are_unimq_errors_with_no_password():
    with start("redis", credentials=("me", "hunter2")) as server:
        wrong = server.url.replace("hunter2", "hunter3")
        with closing(open_store(wrong, 10)) as store, pytest.raises(unimq.Refused) as refused:
            store.ping()
        with closing(open_store(server.url, 10)) as store:
            store.ping()
            server.kill()
            with pytest.raises(unimq.Unavailable) as unavailable:
                claim(store, b"key", "a")
            server.restart()
            assert claim(store, b"key", "a") == MINE
    assert "hunter" not in f"{refused.value} {unavailable.value}"


@pytest.mark.parametrize("has_ids", [True, False])
def test_acknowledgements_do_not_wait_for_a_stuck_handler(monkeypatch, memory_url, has_ids):
    """With so long a heartbeat, nothing else would send them."""
    acked, may_end = [], threading.Event()
    monkeypatch.setattr(MemoryConnection, "ack", lambda _, receipts: acked.extend(receipts))
    if not has_ids:
        monkeypatch.setattr("unimq._api.outgoing.new_id", str)
        for module in ("subscription", "fetch_loop"):
            monkeypatch.setattr(f"unimq._engine.{module}.ACKS_MAY_GATHER", 600)
    with unimq.connect(memory_url, dedup="memory://acks") as client:
        queue = client.queue("jobs")
        queue.publish_many(range(50))
        queue.consume(lambda message: message.json() < 5 or may_end.wait(60), prefetch=50)
        try:
            eventually(lambda: len(acked) == 5, timeout=20)
        finally:
            may_end.set()


def test_every_connection_that_was_dropped_while_idle_is_opened_again():
    """A load balancer forgets them in silence, so the pool's own check sees nothing."""

    def all_at_once(store):
        with redis.Redis.from_url(server.url) as admin:
            admin.client_pause(300)
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda number: claim(store, b"%d" % number, "a"), range(4)))

    with start("redis") as server, closing(open_store(server.url, 2)) as store:
        all_at_once(store)
        idle = [store._nodes.masters[0]._kept, *store._nodes.masters[0]._pool._available_connections]
        assert len(idle) > 1
        for connection in idle:
            connection._sock.shutdown(socket.SHUT_WR)
            connection.can_read = lambda *_, **__: False
        assert all_at_once(store) == [MINE] * 4


@pytest.fixture(scope="module")
def own_redis():
    with start("redis", settings={"save": '""'}) as server:
        yield server


def test_claim_outlasts_its_lease_while_its_client_is_connected_up_to_a_bound(own_redis, monkeypatch):
    with closing(open_store(own_redis.url, 2)) as frozen, closing(open_store(own_redis.url, 2)) as other:
        frozen.attend("ann")
        claim(frozen, b"kept", "ann-1", SHORT)
        with monkeypatch.context() as patch:
            patch.setattr("unimq.dedup.redis.GRACE_MS", 200)
            claim(frozen, b"bounded", "ann-2", SHORT)
        claim(frozen, b"dead", "cat-1", SHORT)
        eventually(lambda: other.claim([(b"bounded", "bob-1"), (b"dead", "bob-1")], LONG) == [MINE, MINE])
        assert claim(other, b"kept", "bob-2") == BUSY
        frozen.close()
        eventually(lambda: claim(other, b"kept", "bob-2") == MINE)


def test_child_that_outlives_its_parent_does_not_keep_the_parents_claims(own_redis):
    program = (
        "import os, sys; from unimq.dedup import open_store; store = open_store(sys.argv[1], 2); "
        "store.attend('parent'); store.claim([(b'orphaned', 'parent-1')], 0.1); "
        "os.fork() or input(); os._exit(0)"
    )
    with subprocess.Popen([sys.executable, "-c", program, own_redis.url], stdin=subprocess.PIPE) as parent:
        assert parent.wait(30) == 0
        with closing(open_store(own_redis.url, 2)) as store:
            eventually(lambda: claim(store, b"orphaned", "other-1") == MINE)
        parent.stdin.write(b"\n")


def test_user_with_exactly_the_documented_rights_has_all_of_dedup(own_redis, memory_url, caplog):
    [rights] = re.findall(
        r"ACL SETUSER unimq on >PASSWORD (.*)",
        (Path(__file__).parents[1] / "docs/dedup-stores.md").read_text(),
    )
    with redis.Redis.from_url(own_redis.url) as admin:
        admin.execute_command("ACL", "SETUSER", "unimq", "on", ">secret", *rights.split())
        url = own_redis.url.replace("://", "://unimq:secret@")
        with closing(open_store(url, 2)) as store:
            store.attend("me")
            claim(store, b"uq:held", "me-1", SHORT)
            claim(store, b"uq:left", "gone-1", SHORT)
            eventually(lambda: claim(store, b"uq:left", "you-1") == MINE)
            assert claim(store, b"uq:held", "you-2") == BUSY
        with unimq.connect(memory_url, dedup=url) as client:
            inbox = listen(queue := client.queue("jobs"))
            queue.publish_many(unimq.Outgoing("x", id="same") for _ in range(2))
            assert until_marker(inbox, queue) == ["x"]
        denied = [entry for entry in admin.acl_log() if not entry["object"].startswith("client")]
    assert (denied, caplog.text) == ([], "")


def test_user_who_may_not_subscribe_has_plain_leases_that_others_respect(own_redis):
    with redis.Redis.from_url(own_redis.url) as admin:
        admin.execute_command("ACL SETUSER plain on >secret ~uq:* +ping +eval +get +set +pexpire +del")
    plain = open_store(own_redis.url.replace("://", "://plain:secret@"), 2)
    with closing(plain), closing(open_store(own_redis.url, 2)) as other:
        with pytest.raises(unimq.Refused):
            plain.attend("me")
        plain.claim([(b"uq:long", "me-1"), (b"uq:freed", "me-1")], 60)
        plain.release([(b"uq:freed", "me-1")])
        claim(plain, b"uq:short", "me-2", SHORT)
        eventually(lambda: claim(plain, b"uq:short", "next-1") == MINE)
        assert other.claim([(b"uq:long", "you-1"), (b"uq:freed", "you-1")], LONG) == [BUSY, MINE]


def test_evictions_and_lost_keys_are_errors_that_the_doctor_sees_too(own_redis, memory_url, caplog):
    url = own_redis.url + "?lease=1"
    with unimq.connect(memory_url, dedup=url) as client, redis.Redis.from_url(own_redis.url) as admin:
        until_marker(listen(queue := client.queue("jobs")), queue)
        assert caplog.text == ""
        own_redis.kill()
        own_redis.restart()
        eventually(lambda: "has lost keys, as after a restart" in caplog.text)
        for number in range(50):
            admin.set(f"cache{number}", b"x" * 100_000)
        admin.config_set("maxmemory-policy", "allkeys-lru")
        admin.config_set("maxmemory", 3_000_000)
        eventually(lambda: admin.info("stats")["evicted_keys"])
        admin.config_set("maxmemory", 0)
        evicted = admin.info("stats")["evicted_keys"]
        eventually(lambda: sum(map(int, re.findall(r"has evicted (\d+) keys", caplog.text))) == evicted)
    with closing(open_store(url, 2)) as store:
        [finding] = [each for each in store.checks() if each.status == "failed"]
    assert f"evicted {evicted} keys" in finding.detail


def test_claim_that_could_not_be_released_is_released_later(memory_url, monkeypatch):
    """Or a store that keeps a live client's claims would hold up the retry."""

    def release_after_a_failure(store, claims, real=MemoryStore.release):
        if not failed:
            failed.append(True)
            raise unimq.Unavailable("a blip")
        real(store, claims)

    failed = []
    monkeypatch.setattr(MemoryStore, "release", release_after_a_failure)
    with unimq.connect(memory_url, dedup="memory://released-later?lease=600") as client:
        queue = client.queue("jobs")
        inbox = listen(queue, lambda message: 1 / (message.attempt - 1), retry=AT_ONCE)
        queue.publish("x")
        assert (inbox.wait(1)[0].attempt, failed) == (2, [True])
