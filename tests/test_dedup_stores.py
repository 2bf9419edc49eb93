"""What is particular to each store. The contract suite has what they share."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import redis

import unimq
from unimq.dedup import ClaimState, open_store
from unimq.testing import eventually, start
from unimq_contract.test_dedup_store import LONG, claim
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
        store._call("CONFIG", "SET", "maxmemory", 1)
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
        idle = [store._client._kept, *store._client._pool._available_connections]
        assert len(idle) > 1
        for connection in idle:
            connection._sock.shutdown(socket.SHUT_WR)
            connection.can_read = lambda *_, **__: False
        assert all_at_once(store) == [MINE] * 4
