"""What every dedup store must do. These tests need no broker.

They run on the store at `--unimq-dedup-url`, or else on the one in memory and on a Redis that they start.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from unimq.dedup import ANY_BODY, ClaimState, Store, open_store
from unimq.testing import eventually
from unimq_pytest import given_dedup_url

MINE, BUSY, DONE = ClaimState
LONG, SHORT = 600, 0.1


def pytest_generate_tests(metafunc):
    kinds = ["given"] if given_dedup_url(metafunc.config) else ["memory", "redis"]
    metafunc.parametrize("url", kinds, ids="{}-store".format, indirect=True)


@pytest.fixture
def url(request):
    return "memory://contract" if request.param == "memory" else request.getfixturevalue("redis_url")


@pytest.fixture
def store(url):
    with closing(open_store(url, 10)) as store:
        yield store


@pytest.fixture
def key():
    return b"uq:\0\xff\r\n" + os.urandom(16)


def claim(store, key, owner, lease=LONG):
    [verdict] = store.claim([(key, owner)], lease)
    return verdict


def test_a_claim_keeps_others_out_but_not_its_owner(store, key):
    assert [claim(store, key, owner) for owner in "abab"] == [MINE, BUSY, MINE, BUSY]


def test_a_finished_key_is_done_for_everyone_even_after_a_release(store, key):
    claim(store, key, "a")
    store.finish(key, LONG)
    store.release([(key, "a")])
    assert [claim(store, key, owner) for owner in "ab"] == [DONE, DONE]


def test_only_its_owner_can_release_a_claim(store, key):
    store.release([(key, "a")])
    claim(store, key, "a")
    store.release([(key, "b")])
    assert claim(store, key, "b") == BUSY
    store.release([(key, "a")])
    assert claim(store, key, "b") == MINE


def test_a_lease_runs_out_and_its_old_owner_has_no_say(store, key):
    began = time.monotonic()
    claim(store, key, "a", SHORT)
    eventually(lambda: claim(store, key, "b") == MINE)
    assert time.monotonic() - began >= SHORT - 0.01
    store.release([(key, "a")])
    assert claim(store, key, "a") == BUSY


def test_renewing_outlasts_the_first_lease(store, key):
    clock = key + b"clock"
    store.claim([(key, "a"), (clock, "a")], SHORT)
    claim(store, key, "a")
    eventually(lambda: claim(store, clock, "b") == MINE)
    assert claim(store, key, "b") == BUSY


def test_done_is_forgotten_after_the_window_however_often_it_is_asked(store, key):
    claim(store, key, "a")
    store.finish(key, SHORT)
    eventually(lambda: claim(store, key, "b") == MINE)


def test_a_done_key_keeps_its_mark_and_no_other_key_has_one(store, key):
    store.remember(key, 2**63 - 1, LONG)
    store.finish(key + b"plain", LONG)
    claim(store, key + b"held", "a")
    keys = [key + suffix for suffix in (b"new", b"", b"held", b"plain")]
    # A store that keeps no marks takes every body for a copy.
    mark = ANY_BODY if type(store).marks is Store.marks else 2**63 - 1
    assert store.marks(keys) == [None, mark, None, ANY_BODY]
    assert [claim(store, each, "b") for each in keys] == [MINE, DONE, BUSY, DONE]


def test_a_batch_is_judged_in_order(store, key):
    store.finish(key + b"done", LONG)
    batch = [(key, "a"), (key + b"done", "b"), (key, "c"), (key + b"new", "d")]
    assert store.claim(batch, LONG) == [MINE, DONE, BUSY, MINE]


@pytest.mark.parametrize("size", [0, 30_000])
def test_a_batch_may_be_empty_or_a_whole_prefetch(store, key, size):
    for owner in "ab":
        batch = [(b"%s%d" % (key, number), owner) for number in range(size)]
        assert store.claim(batch, LONG) == [MINE] * size
        store.release(batch)


def test_of_racing_clients_one_wins_each_key(url, key):
    barrier = threading.Barrier(8, timeout=30)

    def race(owner):
        with closing(open_store(url, 10)) as store:
            barrier.wait()
            return [claim(store, b"%s%d" % (key, number), owner) for number in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for verdicts in zip(*pool.map(race, "abcdefgh"), strict=True):
            assert sorted(verdicts) == [MINE] + [BUSY] * 7


def test_two_hundred_threads_can_share_one_store(store, key):
    barrier = threading.Barrier(200, timeout=30)

    def handle(number):
        barrier.wait()
        own = b"%s%d" % (key, number)
        first = claim(store, own, "a")
        if number % 2:
            store.finish(own, LONG)
        return first, claim(store, own, "b")

    with ThreadPoolExecutor(200) as pool:
        assert list(pool.map(handle, range(200))) == [(MINE, BUSY), (MINE, DONE)] * 100


def test_a_key_can_be_finished_after_close(store, key):
    store.ping()
    claim(store, key, "a")
    store.close()
    store.finish(key, LONG)
    assert claim(store, key, "b") == DONE
