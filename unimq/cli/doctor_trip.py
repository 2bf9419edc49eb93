"""The doctor's round trip: one message goes through a group, a retry and the dead letters."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import unimq
from unimq.admin import Admin, Observer, observing
from unimq.diagnostics import Finding
from unimq.port import Address, Missing, steady_time
from unimq.record import new_id

_NAME = "unimq-doctor"
_GROUP = "check"
_RETRY = unimq.Retry(times=1, delay=0.2)


def checks(admin: Admin, timeout: float) -> list[Finding]:
    trip = _Trip(admin, timeout)
    with observing(trip), _off_the_screen():
        try:
            return [*trip.run(), trip.clean_up()]
        except KeyboardInterrupt:
            trip.clean_up()
            raise


@contextmanager
def _off_the_screen() -> Iterator[None]:
    """The failures that the trip stages would be logged. With any handler, Python does not print them."""
    log = logging.getLogger("unimq")
    log.addHandler(silence := logging.NullHandler())
    try:
        yield
    finally:
        log.removeHandler(silence)


class _Trip(Observer):
    def __init__(self, admin: Admin, timeout: float) -> None:
        self._admin = admin
        self._timeout = timeout
        self._step = ""
        self._refusal: unimq.Refused | None = None
        self._name = f"{_NAME}-{new_id()[:12]}"
        try:
            admin.delete(self._topic)
        except unimq.Error:
            # What cannot be removed is used again, so that it does not pile up.
            self._name = _NAME

    @property
    def _topic(self) -> Address:
        return Address("topic", self._admin.prefix + self._name)

    def held_up(self, address: Address, error: BaseException) -> None:
        """A retry or dead letter is stored in the background, so its refusal reaches no caller."""
        if isinstance(error, unimq.Refused) and address.name == self._topic.name:
            self._refusal = error

    def run(self) -> list[Finding]:
        try:
            seconds = self._travel()
        except unimq.Refused as error:
            remedy = (
                f"Let this user create, write and read {self._topic.name}, the application's names, and "
                "names that start with unimq. Or have an administrator create what the application uses"
            )
            return [
                Finding("round trip", "not checked", "it needs the permission below"),
                Finding("permissions", "failed", f"may not {self._step}: {error}", remedy),
            ]
        except unimq.Error as error:
            remedy = "Look in the broker's log for a full disk, a memory limit, or routing that is turned off"
            return [
                Finding("round trip", "failed", f"cannot {self._step}: {error}", remedy),
                Finding("permissions", "not checked", "the round trip did not end"),
            ]
        return [
            Finding("round trip", "ok", f"{seconds * 1000:.0f} ms, then a retry and a dead letter"),
            Finding("permissions", "ok", f"declare, publish and consume, tried on {self._topic}"),
        ]

    def _travel(self) -> float:
        self._step = "declare a group"
        topic = self._admin.client.topic(self._name)
        group = topic.group(_GROUP)
        self._step = "publish"
        began = steady_time()
        id = topic.publish(b"\0\xff doctor")
        self._step = "consume"
        message = self._receive(group, id)
        seconds = steady_time() - began
        self._step = "retry"
        message.retry()
        message = self._receive(group, id)
        self._step = "dead-letter"
        message.reject("staged by the doctor")
        self._receive(group.dead_letters, id).ack()
        return seconds

    def _receive(self, source: unimq.Group | unimq.DeadLetters, id: str) -> unimq.Message:
        end = steady_time() + self._timeout
        while steady_time() < end and not self._refusal:
            for message in source.receive(timeout=0.5, retry=_RETRY):
                if message.id == id:
                    return message
                # It was left by a run that was cut short.
                message.ack()
        raise self._refusal or unimq.Unavailable(f"the message did not arrive in {self._timeout:g} s")

    def clean_up(self) -> Finding:
        self._admin.close_readers(2)
        try:
            for address in (self._topic._replace(kind="group", group=_GROUP), self._topic):
                with suppress(Missing):
                    self._admin.delete(address)
        except unimq.Unsupported:
            detail = f"this broker cannot delete, so {self._topic} and its group stay for the next run"
            return Finding("clean-up", "ok", detail)
        except unimq.Error as error:
            remedy = f"Remove what is left of {self._topic} with the broker's own tools"
            return Finding("clean-up", "warning", str(error), remedy)
        return Finding("clean-up", "ok", "nothing is left")
