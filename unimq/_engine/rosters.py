"""Keeping this client in the roster of each source that it reads, and knowing who else is there.

A consumer may drop a message only by a roster that it began to read less than TRUST before the message came.
In return, whoever adds a filter waits that long. So nothing that is published afterwards is dropped unseen.
"""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from unimq._engine.connections import GRACE, Connector, SharedConnection
from unimq._engine.events import log
from unimq._model.address import Address
from unimq._model.clock import REAL_TIME
from unimq._model.errors import Error, Refused, Unavailable
from unimq._model.filter import EVERYTHING
from unimq._model.roster import UNSCOPED, Roster
from unimq.port import Connection, Deadline
from unimq.record import new_id

TRUST = 1.0
#: In a filter's place, for a reader of dead letters.
_NO_FILTER = ""
#: A client renews its entry once a heartbeat, and counts as dead after this many.
_LIFE = 6
#: After an outage everyone is overdue, so a client buries others only after so many renewals in a row.
_STEADY = 3
#: Clients that never live that long still bury those who have been dead for an hour.
_LONG_DEAD_MS = 3_600_000
#: A filter counts for this many heartbeats after its consumer has closed, as the next is often about to...
_AFTER_CONSUME = 0.5
#: ...and for this many after `receive` has let go of the source, as it is called again and again.
_AFTER_RECEIVE = 30
#: A broker that blocks writes needs its consumers, so they do not wait longer to be enrolled.
_TO_WRITE = 5.0
_READ_AGAIN = 0.5


class Reading(NamedTuple):
    roster: Roster
    began: float

    def covers(self, when: float) -> bool:
        return when < self.began + TRUST


class Membership:
    """This client's part in one source."""

    def __init__(self, address: Address, stand_in_scope: str) -> None:
        self.address = address
        #: This client's readers, by their filters' texts.
        self.filters: Counter[str] = Counter()
        #: The filters of those that have ended, while they still count.
        self.lingering: dict[str, Deadline] = {}
        self.last = Reading(Roster(), -TRUST)
        self.scope = stand_in_scope
        self.earlier = {UNSCOPED: REAL_TIME.now_ms()}
        #: Why the roster cannot be read.
        self.problem: str | None = None
        self.waiting: set[Callable[[], None]] = set()
        self.announced: set[str] = set()
        #: How many have succeeded in a row.
        self.renewals = 0
        self.tried_at = 0.0
        self.renewal = Deadline(0)
        self.next_read = Deadline(0)
        self.enrolled = False

    @property
    def counted(self) -> set[str]:
        return {*self.filters, *(text for text, end in self.lingering.copy().items() if end.left)}


class Rosters:
    def __init__(self, connector: Connector, *, dedup: bool) -> None:
        self._dedup = dedup
        self._heartbeat = connector.heartbeat
        # Its own, because a broker that blocks writes blocks the writer's whole connection.
        self.connection = SharedConnection(connector, "sharing filters and dedup through")
        #: Where the broker keeps no notes, only this client's readers know of each other.
        self._own_notes: dict[str, str] | None = None if "update_note" in connector.implements else {}
        self._client = new_id()[:12]
        hosts = sorted(str(connector).split(","))
        #: For a source with no note. Another URL of the same broker then has a scope of its own.
        self._stand_in_scope = "url:" + hashlib.blake2b(repr(hosts).encode(), digest_size=8).hexdigest()
        self._memberships: dict[str, Membership] = {}
        self._lock = threading.Lock()
        self._rest = Deadline(0)
        self._work = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="unimq-rosters", daemon=True)

    def is_needed(self, address: Address) -> bool:
        return address.kind != "broadcast" and (self._dedup or (address.kind == "group" and not address.dead))

    def declare(self, address: Address, timeout: float) -> None:
        """Make a group's filter its newest."""

        def change(roster: Roster) -> None:
            roster.newest = address.filter

        membership, deadline = self._membership(address), Deadline(timeout)
        before = self._exchange(membership, None, timeout, retry=True)
        if before.newest != address.filter:
            before = self._exchange(membership, change, deadline.left, retry=True)
        self._announce(membership, address.filter, before)

    def join(self, address: Address, timeout: float, *, polls: bool) -> Membership:
        """`leave` must follow. `polls` is for `receive`."""
        membership = self._membership(address)
        with self._lock:
            membership.filters[_filter_of(address)] += 1
            membership.renewal.reset(self._heartbeat)
            if not self._thread.ident:
                self._thread.start()
        try:
            self._enter(membership, address, Deadline(timeout), polls=polls)
        except BaseException as error:
            if not isinstance(error, Refused) or _filter_of(address) not in (EVERYTHING, _NO_FILTER):
                self.leave(address, polls=False)
                raise
            if self._dedup:
                log.warning("dedup knows %s only by this URL, as it has no note: %s", address.source, error)
        membership.enrolled = True
        self._work.set()
        return membership

    def _enter(self, membership: Membership, address: Address, deadline: Deadline, *, polls: bool) -> None:
        def change(roster: Roster) -> None:
            # A group that is named with no filter may only be looked at, so that counts once it is consumed.
            if address.kind == "group" and not (address.filter or address.dead or polls):
                roster.newest = EVERYTHING
            self._enrol(membership, roster)

        try:
            before = self._exchange(membership, change, min(deadline.left / 2, _TO_WRITE), retry=True)
        except Unavailable:
            membership.renewal.reset(0)
            self._exchange(membership, None, deadline.left, retry=True)
        else:
            self._announce(membership, _filter_of(address), before)

    def leave(self, address: Address, *, polls: bool) -> None:
        """Never blocks."""
        with self._lock:
            if membership := self._memberships.get(address.path):
                text = _filter_of(address)
                seconds = self._heartbeat * (_AFTER_RECEIVE if polls else _AFTER_CONSUME)
                if seconds > membership.lingering.get(text, Deadline(0)).left:
                    membership.lingering[text] = Deadline(seconds)
                membership.filters -= Counter([text])
                membership.renewal.reset(min(seconds, membership.renewal.left))
        self._work.set()

    def forget(self, address: Address) -> None:
        """Before a source is deleted, so that no late word of this client's brings its note back."""
        with self._lock:
            if (membership := self._memberships.get(address.path)) and not membership.filters:
                del self._memberships[address.path]

    def as_of(self, membership: Membership, when: float, wake: Callable[[], None]) -> Roster | None:
        """The roster for a message that came then. If it must be read first, `wake` is called after that."""
        if membership.last.covers(when):
            return membership.last.roster
        membership.waiting.add(wake)
        self._work.set()
        return None

    def read(self, address: Address, timeout: float) -> Roster:
        return self._exchange(self._membership(address), None, timeout, retry=True)

    def scopes(self, address: Address, timeout: float) -> dict[str, int]:
        """For a move: all the dedup scopes under which this source's IDs may be known."""
        membership = self._membership(address)
        with suppress(Refused):
            self._exchange(membership, None, timeout, retry=True)
        return membership.earlier | {membership.scope: REAL_TIME.now_ms()}

    def inherit(self, address: Address, scopes: dict[str, int], timeout: float) -> None:
        """For a move: what was handled under these scopes is handled here. It waits until consumers know."""
        membership, patience = self._membership(address), Deadline(_LIFE / 2 * self._heartbeat)
        before = self._exchange(
            membership, lambda roster: roster.inherit(scopes.items()), timeout, retry=True
        )
        if before.scope and not scopes.keys() <= {before.scope, *before.earlier}:
            while patience.left and before.renewals & membership.last.roster.renewals:
                time.sleep(_READ_AGAIN)
                self._exchange(membership, None, timeout, retry=True)

    def _membership(self, address: Address) -> Membership:
        with self._lock:
            return self._memberships.setdefault(
                address.path, Membership(address.source, self._stand_in_scope)
            )

    def _announce(self, membership: Membership, text: str, before: Roster) -> None:
        """Wait until no other consumer trusts a roster that lacks this filter."""
        is_known = text in membership.announced and text in (before.newest, *before.running)
        others = {each for each, clients in before.readers.items() if clients.keys() - {self._client}}
        if text != _NO_FILTER and not is_known and others - {text, EVERYTHING, _NO_FILTER}:
            time.sleep(TRUST)
        membership.announced.add(text)

    def _enrol(self, membership: Membership, roster: Roster) -> None:
        now, is_steady = REAL_TIME.now_ms(), membership.renewals >= _STEADY
        roster.bury(now if is_steady else now - _LONG_DEAD_MS)
        roster.enrol(self._client, membership.counted, now + int(_LIFE * self._heartbeat * 1000))
        if self._dedup and self._own_notes is None and roster.scope != membership.scope:
            is_new = membership.scope == self._stand_in_scope
            if not roster.scope:
                # A note that was lost gets its scope back from the consumers that outlive it.
                roster.scope = new_id()[:16] if is_new else membership.scope
                roster.inherit(membership.earlier.items())
            if membership.enrolled:
                roster.inherit([(membership.scope, now)])

    def _exchange(
        self, membership: Membership, change: Callable[[Roster], None] | None, timeout: float, *, retry: bool
    ) -> Roster:
        """Read the roster, or change it. Returns it as it was before."""
        address, notes = membership.address, []

        def apply(note: str) -> str:
            roster = Roster.parse(note)
            if change:
                change(roster)
            notes.append((note, str(roster)))
            return notes[-1][1]

        def act(connection: Connection) -> None:
            began = REAL_TIME.monotonic()
            if self._own_notes is not None:
                self._own_notes[address.path] = apply(self._own_notes.get(address.path, ""))
            elif change:
                connection.update_note(address, apply)
            else:
                apply(connection.note(address))
            # Still under the connection's lock, so an older reading never replaces a newer one.
            membership.last = Reading(roster := Roster.parse(notes[-1][1]), began)
            membership.problem = None
            # A consumer changes its scope only once the old one is among the earlier.
            if roster.scope and (
                not membership.enrolled or membership.scope in (roster.scope, *roster.earlier)
            ):
                membership.scope, membership.earlier = roster.scope, roster.earlier

        try:
            if retry:
                self.connection.call(act, timeout)
            else:
                with self.connection.use(timeout) as connection:
                    act(connection)
        except Refused as error:
            raise Refused(
                f"the filters and the dedup scope of {address} are kept in its note: {error}"
            ) from None
        return Roster.parse(notes[0][0])

    def _run(self) -> None:
        while not self._closed:
            self._work.clear()
            self._work.wait(self._turn())

    def _turn(self) -> float | None:
        """Do what is due, with reads ahead of renewals. Returns how long nothing more will be."""
        memberships = list(self._memberships.copy().values())
        for membership in memberships:
            if membership.waiting and not membership.next_read.left:
                self._read(membership)
        active = [each for each in memberships if each.filters or each.enrolled]
        if overdue := [each for each in active if not (each.renewal.left or self._rest.left)]:
            self._renew(min(overdue, key=lambda each: each.tried_at), _TO_WRITE)
        renewals = [max(each.renewal.left, self._rest.left) for each in active]
        return min(renewals + [each.next_read.left for each in memberships if each.waiting], default=None)

    def _read(self, membership: Membership) -> None:
        try:
            self._exchange(membership, None, 2 * self._heartbeat, retry=False)
        except Exception as error:
            membership.problem = f"the filters of its other consumers cannot be read: {error}"
            membership.next_read.reset(_READ_AGAIN)
        else:
            while membership.waiting:
                membership.waiting.pop()()

    def _renew(self, membership: Membership, timeout: float) -> None:
        membership.tried_at = REAL_TIME.monotonic()
        ends = [left for end in membership.lingering.copy().values() if (left := end.left)]
        membership.renewal.reset(min([self._heartbeat, *ends]))
        deadline, is_reading = Deadline(timeout), bool(membership.counted)
        try:
            # To say goodbye in the note of a source that is gone would bring the note back.
            if is_reading or self._exchange(membership, None, timeout, retry=False).readers:
                self._exchange(
                    membership, lambda roster: self._enrol(membership, roster), deadline.left, retry=False
                )
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("the note of %s cannot be updated", membership.address)
            membership.renewals = 0
            if isinstance(error, Unavailable):
                # Where writes are blocked, reads must still get their turn.
                self._rest.reset(_TO_WRITE - deadline.left + _READ_AGAIN)
                membership.renewal.reset(0)
                return
        else:
            membership.renewals = membership.renewals + 1 if is_reading else 0
        membership.enrolled = is_reading

    def close(self, timeout: float) -> None:
        self._closed = True
        self._work.set()
        deadline = Deadline(timeout)
        if self._thread.ident:
            self._thread.join(timeout)
        for membership in self._memberships.copy().values():
            if membership.enrolled and deadline.left:
                membership.filters.clear()
                membership.lingering.clear()
                self._renew(membership, deadline.left)
        self.connection.close()
        if self._thread.ident:
            self._thread.join(GRACE)


def _filter_of(address: Address) -> str:
    return _NO_FILTER if address.dead else address.filter or EVERYTHING
