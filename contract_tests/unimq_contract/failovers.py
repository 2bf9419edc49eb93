"""The storm on replicated servers: leaders are killed, frozen and restarted in turn.

The clients have the default URL options. A delay counts against unimq only while the servers are *calm*:
each has a leader, and no consumer has just been killed.
"""

import itertools
import math
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import unimq
from unimq.testing import eventually
from unimq_contract.checker import longest_calm
from unimq_contract.load import RETRY, THREADS, Load

FAULTS = ("kill_leader", "freeze_leader", "rolling_restart", "kill_redis", "freeze_redis")
#: In seconds of calm: the longest that work may stand still, and that a retry or delayed message may be late.
PROMISED = 5
#: Long enough for a broken promise to show before the next fault could mend or hide it.
_WATCHED_FOR = PROMISED + 3
_MOST_FROZEN = 20
_TO_ELECT = 90
#: A killed consumer's messages come back when its leases have run out.
_TO_RETURN = 30
#: Redis copies a write after it has confirmed it, so a failover can lose the marks of its last moment.
_UNCOPIED = 0.5
_PUBLISH_TIMEOUT = 30


class Leadership:
    """Asks a server who leads, all the time, and notes when nobody did."""

    def __init__(self, server):
        self.server = server
        #: From when to when. A change between two looks has no length, and an open one has no end.
        self.vacancies = []
        self.leader = server.leader()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    def _watch(self):
        while not self._over.wait(0.2):
            asked, leader = time.time(), None
            with suppress(unimq.Unavailable):
                leader = self.server.leader()
            if leader is not self.leader:
                if self.leader:
                    self.vacancies.append([asked, math.inf])
                if leader:
                    self.vacancies[-1][1] = time.time()
                self.leader = leader


class FailoverStorm(Load):
    def __init__(self, server, redis, ledger, name, seed, interface):
        super().__init__(redis.url, ledger, name, seed, interface)
        self.faults = Counter()
        #: The worst of the run in seconds, and counts.
        self.figures = {}
        self._broker, self._redis = Leadership(server), Leadership(redis)
        #: From when to when a node was away that no other could stand in for.
        self._absences = []
        self._replacements = []
        self._redis_taken_at = []
        self._confirmed_at = []
        self._due = {}
        self._failed = []
        self._repeated = []
        self._over = threading.Event()

    def run(self, faults, rate):
        """Returns what went wrong. It publishes `rate` messages a second until the faults have run out."""
        with self._stack as stack:
            self._begin(self._broker.server.url)
            stack.enter_context(self._broker)
            stack.enter_context(self._redis)
            pool = stack.enter_context(ThreadPoolExecutor(THREADS))
            stack.callback(self._over.set)
            senders = [pool.submit(self._publish, thread, THREADS / rate) for thread in range(THREADS)]
            eventually(lambda: len(self._ledger.entries("failed")) >= 10)
            began = time.time()
            for fault in faults:
                self.faults[fault] += 1
                getattr(self, fault)()
            ended = time.time()
            self._over.set()
            for sender in senders:
                sender.result()
            return self._verdict(self._may_be_forgotten) + self._broken_promises(began, ended)

    def _publish(self, thread, interval):
        chance, earlier = random.Random(f"{self._seed} {thread} pace"), deque(maxlen=20)
        at = time.monotonic() + chance.random() * interval
        for body, options in self._messages(thread):
            # After a pause it does not catch up, so that the pause is not followed by an overload.
            at = max(at + interval, time.monotonic() + chance.random() * interval / 2)
            if self._over.wait(at - time.monotonic()):
                return
            if self._send(body, options):
                self.confirmed.append(options["id"])
            if options.get("delay") == body["fail"] == 0:
                earlier.append((body, options))
            # Without duplicates, a mark that Redis has lost would seldom show.
            if earlier and chance.random() < 0.05:
                self._repeated.append(self._send(*chance.choice(earlier)))

    def _send(self, body, options):
        while True:
            began = time.time()
            try:
                self._topic.publish(body, **options)
            except unimq.Error as error:
                self._failed.append((began, time.time(), error, "order_key" in options))
                if self._over.wait(0.1):
                    return False
            else:
                self._confirmed_at.append(now := time.time())
                if delay := options.get("delay"):
                    self._due[options["id"]] = max(now, began + delay)
                return True

    def kill_leader(self):
        self._take_away(self._broker, "kill")

    def freeze_leader(self):
        self._take_away(self._broker, "freeze")

    def kill_redis(self):
        self._take_away(self._redis, "kill")

    def freeze_redis(self):
        self._take_away(self._redis, "freeze")

    def _take_away(self, leadership, how):
        node = eventually(lambda: leadership.leader, timeout=_TO_ELECT)
        if leadership is self._redis:
            self._redis_taken_at.append(time.time())
        with self._absence(leadership.server):
            getattr(node, how)()
            try:
                patience = _TO_ELECT if how == "kill" else _MOST_FROZEN
                eventually(lambda: leadership.leader not in (None, node), timeout=patience)
            except AssertionError:
                # A frozen primary may keep its lock.
                assert how == "freeze", f"no node has taken over from {node} in {_TO_ELECT} s"
            else:
                time.sleep(_WATCHED_FOR)
            node.restart() if how == "kill" else node.thaw()
        time.sleep(_WATCHED_FOR)

    def rolling_restart(self):
        for node in self._broker.server.nodes:
            with self._absence(self._broker.server):
                node.restart()
        time.sleep(_WATCHED_FOR)

    @contextmanager
    def _absence(self, server):
        began = time.time()
        yield
        if not server.fails_over:
            self._absences.append((began, time.time()))

    def replace_consumers(self):
        began = time.time()
        self.kill_consumer()
        self.redeploy()
        time.sleep(max(0, began + _TO_RETURN - time.time()))
        self._replacements.append((began, time.time()))

    def _may_be_forgotten(self, entry):
        return any(abs(entry.at - taken) < _UNCOPIED for taken in self._redis_taken_at)

    def _may_have_had_no_leader(self, at):
        """Where no node takes over from another, an order key fails at once while its own is away."""
        return any(start <= at <= end + PROMISED for start, end in self._absences)

    def _broken_promises(self, began, ended):
        vacancies = self._broker.vacancies + self._redis.vacancies
        upsets = vacancies + self._absences + self._replacements
        plain = self._entries("plain")
        work = {"publishing": sorted(self._confirmed_at)} | {
            f"the {group} group": [entry.at for entry in self._entries(group) if entry.event == "start"]
            for group in ("plain", "ordered")
        }
        stalls = [
            (longest_calm(*gap, upsets), f"{name} stood still", gap[0])
            for name, times in work.items()
            for gap in itertools.pairwise([began, *(at for at in times if began < at < ended), ended])
        ]
        late = [(longest_calm(due, at, upsets), f"{id} was late", due) for id, due, at in self._waits(plain)]
        unexcused = [
            f"a publish failed at {end - began:.0f} s, after {end - start:.1f} s: {error!r}"
            for start, end, error, is_keyed in self._failed
            if end - start < _PUBLISH_TIMEOUT - 1 or longest_calm(start, end, upsets) > PROMISED
            if not (is_keyed and self._may_have_had_no_leader(end))
        ]
        done = Counter((entry.source, entry.id) for entry in self._ledger.entries("done"))
        self.figures = {
            "longest without a leader": max((min(end, ended) - start for start, end in vacancies), default=0),
            "slowest to resume": max(stalls)[0],
            "latest retry or delayed message": max(late)[0],
            "publishes that failed": len(self._failed),
            "duplicates sent": sum(self._repeated),
            "handled again after a kill or a lost mark": sum(done.values()) - len(done),
        }
        return unexcused + [
            f"{what} for {seconds:.1f} s of calm, from {at - began:.0f} s into the run"
            for seconds, what, at in sorted(stalls + late, reverse=True)
            if seconds > PROMISED
        ]

    def _waits(self, entries):
        """For each retry and delayed message: its ID, when it was due, and when it came."""
        due = dict(self._due)
        for entry in entries:
            if entry.event == "start" and entry.id in due:
                yield entry.id, due.pop(entry.id), entry.at
            elif entry.event == "failed" and entry.attempt <= RETRY.times:
                due[entry.id] = entry.at + RETRY.backoff(entry.attempt)
