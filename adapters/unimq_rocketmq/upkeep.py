"""What a subscription does as it runs: it looks for losses, and saves dead letters and timers from them."""

import logging
import math
from contextlib import suppress
from dataclasses import replace

from unimq.port import Address, Deadline, Error, Loss, Missing, Refused
from unimq_rocketmq import chores, dead_letters, names, retention
from unimq_rocketmq.chores import Chore, Steps
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.leases import Reader
from unimq_rocketmq.locks import Lock
from unimq_rocketmq.remoting import Channel
from unimq_rocketmq.retention import Watch
from unimq_rocketmq.skipped_timers import Rescuer

log = logging.getLogger("unimq")

#: Well within the minute that a lock lasts.
_LONGEST_ROUND = 20


class Upkeep:
    def __init__(self, cluster: Cluster, address: Address, losses: list[Loss]) -> None:
        self._cluster, self._address, self._losses = cluster, address, losses
        self._watches: list[Watch] = []
        self._letters: list[tuple[Watch, dead_letters.Keeper]] = []
        self._locks: list[Lock] = []
        self._rescuers: list[Rescuer] = []
        self._chores: dict[Watch | Lock | Rescuer, Chore] = {}
        self._round = min(2 * cluster.endpoint.heartbeat, _LONGEST_ROUND)
        self._next_round, self._closing = Deadline(0), Deadline(math.inf)
        self._problem = ""

    def add(self, reader: Reader, queues: int) -> Watch:
        """Call it for each topic and master that the subscription polls."""
        address, channel, group = self._address, reader.channel, reader.group
        is_shared = reader.topic != names.target(address)
        if address.dead:
            with suppress(Refused):
                self._hold(dead_letters.readers_lock(reader))
        elif not is_shared:
            with suppress(Missing):
                self._add_letters(replace(reader, topic=names.target(address.dead_letters)))
        if not address.dead:
            has_replicas = reader.master in self._cluster.replicated
            self._rescuers.append(Rescuer(reader, self._closing, has_replicas=has_replicas))
        self._watches.append(watch := Watch(channel, group, reader.topic, queues, is_shared=is_shared))
        return watch

    def _add_letters(self, reader: Reader) -> None:
        for share in self._cluster.route(reader.topic):
            if share.master == reader.master:
                queues, lease = share.read_queues, self._cluster.endpoint.patience
                watch = Watch(reader.channel, reader.group, reader.topic, queues, is_shared=False)
                self._letters.append((watch, dead_letters.Keeper(reader, queues, lease, self._closing)))

    def _hold(self, lock: Lock) -> None:
        while not chores.run(lock.channel, lock.take()):
            self._cluster.pause(0.02, f"a consumer is moving {self._address} to keep them from retention")
        self._locks.append(lock)

    def drop(self, channel: Channel) -> None:
        self._watches = [watch for watch in self._watches if watch.channel is not channel]
        self._letters = [letters for letters in self._letters if letters[0].channel is not channel]
        self._locks = [lock for lock in self._locks if lock.channel is not channel]
        self._rescuers = [rescuer for rescuer in self._rescuers if rescuer.channel is not channel]
        self._chores = {it: chore for it, chore in self._chores.items() if it.channel is not channel}

    def look_now(self, watch: Watch) -> None:
        """Before a poll that follows a pause, since it would skip what was deleted in that pause."""
        if chore := self._chores.pop(watch, None):
            chore.complete()
        chores.run(watch.channel, self._guarded(self._look(watch)))

    def advance(self) -> None:
        if not self._next_round.left:
            self._next_round.reset(self._round)
            rounds: list[tuple[Watch | Lock, Steps[object]]] = [
                *((watch, self._look(watch)) for watch in self._watches),
                *((watch, self._keep(watch, keeper)) for watch, keeper in self._letters),
                *((lock, lock.take()) for lock in self._locks),
            ]
            for subject, steps in rounds:
                if subject not in self._chores:
                    self._chores[subject] = Chore(subject.channel, self._guarded(steps))
        for rescuer in self._rescuers:
            if not rescuer.next_turn.left and rescuer not in self._chores:
                steps = self._guarded(rescuer.rescue(), "timers that a failover has skipped")
                self._chores[rescuer] = Chore(rescuer.channel, steps)
        if self._chores:
            self._chores = {subject: chore for subject, chore in self._chores.items() if chore.advance()}

    def _look(self, watch: Watch) -> Steps[None]:
        count = yield from watch.newly_lost(polled_round=self._round)
        self._report(count, self._address.dead)
        if not (self._address.ordered or self._address.dead):
            self._report((yield from watch.lapsed().newly_lost()), False)

    def _keep(self, watch: Watch, keeper: dead_letters.Keeper) -> Steps[None]:
        self._report((yield from watch.newly_lost()), True)
        yield from keeper.keep()

    def _report(self, count: int, dead: bool) -> None:
        if count:
            self._losses.append(Loss(count, f"{retention.CAUSE}. {retention.REMEDY}", dead))

    def _guarded(self, steps: Steps[object], danger: str = "retention") -> Steps[None]:
        """A chore that fails is tried again in the next round, and consuming goes on."""
        try:
            yield from steps
        except Error as error:
            if str(error) != self._problem:
                log.warning("%s is not guarded against %s: %s", self._address, danger, error)
            self._problem = str(error)

    def finish(self) -> None:
        self._closing.reset(self._cluster.deadline.left / 4)
        for chore in self._chores.values():
            chore.complete()
        for lock in self._locks:
            chores.run(lock.channel, lock.release())
