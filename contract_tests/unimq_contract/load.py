"""What every storm has: a topic's groups, their consumers, a mix of messages, and the verdict."""

import itertools
import random
import time
from contextlib import ExitStack

import unimq
from unimq_contract import checker
from unimq_contract.blocking import connecting
from unimq_contract.worker import Worker

THREADS = 100
#: The group that is neither ordered nor idle waits like this.
RETRY = unimq.Retry(times=3, delay=0.5)
#: With no progress for this long, what is left counts as lost. A killed consumer's leases end sooner.
_STRANDED_AFTER = 60
_GROUPS = {"plain": {}, "ordered": {"ordered": True, "keys": ["ordered"]}, "idle": {}}


class Load:
    def __init__(self, dedup_url, ledger, name, seed, interface):
        self.confirmed = []
        self._dedup, self._ledger, self._name, self._seed = dedup_url, ledger, name, seed
        self._interface = interface
        self._chance = random.Random(seed)
        self._killed = set()
        self._stack = ExitStack()

    def _begin(self, url):
        self._url = url
        connect = self._stack.enter_context(connecting(self._interface))
        self._topic = self._stack.enter_context(connect(url, dedup="")).topic(self._name)
        self._groups = {group: self._topic.group(group, **options) for group, options in _GROUPS.items()}
        self._workers = [(group, self._spawn(group)) for group in ("plain", "plain", "ordered", "ordered")]

    def _messages(self, thread):
        """One publisher's bodies with their options, without end."""
        chance, in_order = random.Random(f"{self._seed} {thread}"), 0
        for number in itertools.count():
            body = {"fail": chance.choices([0, 1, 2], [96, 3, 1])[0]}
            if chance.random() < 0.5:
                yield body, {"id": f"{thread}#{in_order}", "key": "ordered", "order_key": str(thread)}
                in_order += 1
            else:
                body["fail"] += 99 * (chance.random() < 0.005)
                delay = chance.choices([0, chance.uniform(0, 6)], [9, 1])[0]
                yield body, {"id": f"{thread}-{number}", "delay": delay}

    def _spawn(self, group):
        delay = 0.02 if group == "ordered" else RETRY.delay
        options = _GROUPS[group] | {"retry": {"times": RETRY.times, "delay": delay}}
        options["interface"] = self._interface
        source = f"{self._name}/{group}"
        worker = Worker(
            self._ledger, False, url=self._url, dedup=self._dedup, source=source, concurrency=4, **options
        )
        self._stack.callback(worker.discard)
        return worker

    def _entries(self, group):
        return [entry for entry in self._ledger.entries() if entry.source.endswith(f"/{group}")]

    def _verdict(self, forgotten=lambda entry: False):
        self._spawn("idle")
        return [f"{name}: {fault}" for name in self._groups for fault in self._judge(name, forgotten)]

    def _judge(self, name, forgotten):
        expected = {id for id in self.confirmed if name != "ordered" or "#" in id}
        dead = set()

        def unsettled():
            left = expected - {entry.id for entry in self._entries(name) if entry.event == "done"} - dead
            if len(left) < len(expected) / 20:
                dead.update(letter.id for letter in self._groups[name].dead_letters.peek(10_000))
            return len(left - dead)

        left, moved_at = unsettled(), time.monotonic()
        while left and time.monotonic() - moved_at < _STRANDED_AFTER:
            time.sleep(0.5)
            if (now_left := unsettled()) < left:
                left, moved_at = now_left, time.monotonic()
        options = {"killed": self._killed, "dead": dead, "ordered": name == "ordered", "forgotten": forgotten}
        return checker.faults(expected, self._entries(name), **options)

    def kill_consumer(self):
        self._replace(lambda worker: (self._killed.add(worker.name), worker.kill()))

    def redeploy(self):
        self._replace(Worker.terminate)

    def _replace(self, end):
        group, worker = self._workers.pop(self._chance.randrange(len(self._workers)))
        end(worker)
        self._workers.append((group, self._spawn(group)))
