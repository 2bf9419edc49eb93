"""Dedup by message ID: claim with a renewed lease, handle, then mark done; release on failure.

A handler's own thread writes its mark. Every other call to the store is made by one thread of the client's,
so that a slow store never holds up a fetch loop.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from unimq._engine.events import Outage
from unimq._engine.keys import key_for, mark_for
from unimq._engine.rosters import Membership
from unimq._engine.store_watch import StoreWatch
from unimq._model.address import Address
from unimq._model.clock import REAL_TIME, Clock
from unimq.dedup import ANY_BODY, ClaimState, Store
from unimq.record import Record, new_id


@dataclass(slots=True, eq=False)
class Claim:
    key: bytes
    owner: str
    address: Address
    record: Record
    membership: Membership
    good_until: float = 0.0
    #: Its ID belongs to another body, so its key is its body's.
    by_body: bool = False
    #: With DONE: what was handled was another body.
    conflicts: bool = False


Answer = Callable[[Sequence[ClaimState]], None]
_PROBE = b"uq:probe"


class Claims:
    """One client's claims. While the store is out of reach no claim is good, so consuming pauses."""

    def __init__(
        self, store: Store, window: float, clock: Clock, count_forgotten: Callable[[int], None]
    ) -> None:
        self.store = store
        self._lease: float = store.endpoints[0].options["lease"]
        self._window = window
        self._now = clock.monotonic
        client = new_id()
        self._owners = map(f"{client}-{{}}".format, itertools.count())
        self._watch = StoreWatch(store, client, count_forgotten)
        #: Not until the first claim, so that a client that only publishes costs the store nothing.
        self._visit_at: float | None = None
        self._asked: deque[tuple[Sequence[Claim], Answer]] = deque()
        self._unwanted: deque[Claim] = deque()
        self._held: set[Claim] = set()
        #: What the store has still to be told.
        self._unmarked: set[Claim] = set()
        self._unreleased: set[Claim] = set()
        self._upkeep_at = 0.0
        self._outage = Outage("dedup, and so consuming,")
        self._work = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="unimq-dedup", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def problem(self) -> str | None:
        if self._thread.ident and not self._thread.is_alive():
            return "the thread for dedup has ended"
        return str(cause) if (cause := self._outage.cause) else None

    def new_claim(self, address: Address, record: Record, membership: Membership) -> Claim:
        return Claim(
            key_for(address, record, membership.scope), next(self._owners), address, record, membership
        )

    def ask(self, claims: Sequence[Claim], answer: Answer) -> None:
        """Never blocks. `answer` is called on the dedup thread, with BUSY for all if the store is away."""
        self._asked.append((claims, answer))
        self._work.set()

    def release(self, claims: Iterable[Claim]) -> None:
        """Never blocks."""
        self._unwanted += list(claims)
        self._work.set()

    def is_good(self, claim: Claim) -> bool:
        return not self._outage.cause and claim.good_until > self._now()

    def finish(self, claim: Claim) -> bool:
        """Mark it before the next handler starts, so that a crash there cannot repeat this one.

        False if the mark has to wait for the store.
        """
        try:
            self._mark(claim)
        except Exception as error:
            self._unmarked.add(claim)
            self._outage.begin(error)
        self._held.discard(claim)
        if self._closed:
            # A handler outlived the client, and the call above opened a new socket.
            self.store.close()
        return claim not in self._unmarked

    def _mark(self, claim: Claim) -> None:
        self.store.remember(claim.key, mark_for(claim.record), self._window)

    def _run(self) -> None:
        try:
            while not self._closed:
                self._work.wait(max(0, self._upkeep_at - self._now()))
                self._work.clear()
                self.turn()
            self._release(self._pop_unwanted())
            with suppress(Exception):
                self._catch_up()
        finally:
            self.store.close()

    def turn(self) -> None:
        """Do all that is waiting, with one call to the store for the claims of every subscription."""
        unwanted = self._pop_unwanted()
        asked = [self._asked.popleft() for _ in range(len(self._asked))]
        # First, so that a retry does not meet its own failed attempt's claim.
        self._release(unwanted)
        if (asked if self._visit_at is None else self._now() >= self._visit_at) and not self._closed:
            self._visit_at = self._now() + self._lease / 2
            self._watch.visit()
        if asked and not self._closed:
            states = self._claim([claim for some, _ in asked for claim in some], is_new=True)
            # Again, for those that were given up before they had been asked for.
            self._release(unwanted)
            answers = iter(states)
            for some, answer in asked:
                answer(list(itertools.islice(answers, len(some))))
        if self._now() >= self._upkeep_at and not self._closed:
            self._upkeep_at = self._now() + min(1.0, self._lease / 4)
            self._keep_up()

    def _pop_unwanted(self) -> list[Claim]:
        return [self._unwanted.popleft() for _ in range(len(self._unwanted))]

    def _release(self, claims: list[Claim]) -> None:
        held = self._held.intersection(claims)
        self._held -= held
        for claim in held:
            claim.good_until = 0.0
        self._unreleased |= held
        if held and not self._outage.cause:
            with suppress(Exception):
                self._catch_up()

    def _catch_up(self) -> None:
        for claim in self._unmarked.copy():
            self._mark(claim)
            self._unmarked.discard(claim)
        # A store may keep a claim beyond its lease for as long as this client is there.
        if self._unreleased:
            self.store.release([(claim.key, claim.owner) for claim in self._unreleased])
            self._unreleased.clear()

    def _claim(self, claims: Sequence[Claim], *, is_new: bool) -> list[ClaimState]:
        # Half the lease, so that a handler never starts on a claim that is about to run out.
        good_until = self._now() + self._lease / 2
        if is_new:
            # Even if the answer is lost, the store may have granted them.
            self._held.update(claims)
        try:
            self._catch_up()
            asked = [(claim.key, claim.owner) for claim in claims] or [(_PROBE, next(self._owners))]
            states = self.store.claim(asked, self._lease)[: len(claims)]
            if is_new:
                self._compare(claims, states)
            for claim, state in zip(claims, states, strict=True):
                if state is ClaimState.MINE:
                    # A renewal must not make good a claim whose comparison has failed.
                    claim.good_until = good_until if is_new or claim.good_until else 0.0
                else:
                    claim.good_until = 0.0
                    if is_new or state is ClaimState.DONE:
                        self._held.discard(claim)
        except Exception as error:
            self._outage.begin(error)
            return [ClaimState.BUSY] * len(claims)
        self._outage.end()
        return states

    def _compare(self, claims: Sequence[Claim], states: list[ClaimState]) -> None:
        """Correct the states by what earlier scopes have handled, and by which body was handled."""
        since = REAL_TIME.now_ms() - self._window * 1000
        lookups = [
            (index, key)
            for index, (claim, state) in enumerate(zip(claims, states, strict=True))
            if state is not ClaimState.BUSY
            for key in ([claim.key] if state is ClaimState.DONE else []) + _earlier_keys(claim, since)
        ]
        if not lookups:
            return
        found: dict[int, set[int]] = {}
        for (index, _), mark in zip(lookups, self.store.marks([key for _, key in lookups]), strict=True):
            if mark:
                found.setdefault(index, set()).add(mark)
            elif states[index] is ClaimState.DONE and index not in found:
                # It has been forgotten in between.
                states[index] = ClaimState.BUSY
        if granted := [claims[index] for index in found if states[index] is ClaimState.MINE]:
            self.store.release([(claim.key, claim.owner) for claim in granted])
        for index, marks in found.items():
            (claim := claims[index]).conflicts = False
            is_copy = claim.by_body or marks & {ANY_BODY, mark_for(claim.record)}
            states[index] = ClaimState.DONE if is_copy else self._judge_other_body(claim, since)

    def _judge_other_body(self, claim: Claim, since: float) -> ClaimState:
        key = key_for(claim.address, claim.record, claim.membership.scope, by_body=True)
        if claim.record.sweep or claim.address.dead:
            # Somebody has asked for this one. It is claimed again in a moment, under its new key.
            claim.key, claim.by_body = key, True
            return ClaimState.BUSY
        claim.conflicts = not any(self.store.marks([key, *_earlier_keys(claim, since, by_body=True)]))
        return ClaimState.DONE

    def _keep_up(self) -> None:
        soon = self._now() + self._lease / 3
        fading = [claim for claim in self._held.copy() if claim.good_until < soon]
        # With none it probes, or an idle client would not learn that it is back. A full store answers pings.
        if fading or self._outage.cause or self._unmarked or self._unreleased:
            self._claim(fading, is_new=False)

    def close(self, timeout: float) -> None:
        self._closed = True
        self._work.set()
        self._thread.join(timeout)


def _earlier_keys(claim: Claim, since: float, *, by_body: bool = False) -> list[bytes]:
    return [
        key_for(claim.address, claim.record, scope, by_body=by_body or claim.by_body)
        for scope, used_at in claim.membership.earlier.items()
        if used_at > since
    ]
