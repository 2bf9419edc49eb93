"""The demo's application: sign-ups go to an SMS group and an e-mail group, and the SMS gateway is flaky."""

import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import unimq
from unimq.admin import Admin
from unimq.cli.output import note
from unimq.port import steady_time
from unimq.record import new_id
from unimq.testing.cleanup import remove

#: How long the messages get to meet their ends, in seconds.
PATIENCE = 30.0
_RETRY = unimq.Retry(times=2, delay=0.2)
_DEAD = "dead letter (failed: GatewayDown: no signal)"


class SignUp(NamedTuple):
    user: str
    case: str
    copies: int
    sms_failures: int
    sms_expected: str


_SIGN_UPS = (
    SignUp("alice", "sent once", 1, 0, "handled"),
    SignUp("bob", "sent twice", 2, 0, "handled"),
    SignUp("carol", "fails once", 1, 1, "attempt 1 failed, handled"),
    SignUp("dave", "always fails", 1, 99, f"attempt 1 failed, attempt 2 failed, attempt 3 failed, {_DEAD}"),
)


class GatewayDown(Exception):
    """The failure that the story stages."""


@dataclass(frozen=True)
class Result:
    message: str
    case: str
    group: str
    observed: str
    expected: str

    @property
    def ok(self) -> bool:
        return self.observed == self.expected


class Service:
    """A group's handler, and what it saw."""

    def __init__(self, group: unimq.Group, failures: dict[str, int]) -> None:
        self.group = group
        self._failures = failures
        self._events: defaultdict[str, list[str]] = defaultdict(list)

    def handle(self, message: unimq.Message) -> None:
        user = message.json()["user"]
        if message.attempt <= self._failures.get(user, 0):
            self._events[user].append(f"attempt {message.attempt} failed")
            raise GatewayDown("no signal")
        self._events[user].append("handled")

    def histories(self) -> dict[str, list[str]]:
        letters = self.group.dead_letters.peek()
        histories = {sign_up.user: self._events[sign_up.user].copy() for sign_up in _SIGN_UPS}
        for letter in letters:
            histories[letter.json()["user"]].append(f"dead letter ({letter.reason}: {letter.error})")
        return histories

    def is_done(self) -> bool:
        ended = all(
            any(event.startswith(("handled", "dead letter")) for event in events)
            for events in self.histories().values()
        )
        # A second copy that still waits in the broker has not been shown to be dropped.
        return ended and not self.group.depth()


def play(mq: unimq.Client, cleaner: Admin | None) -> list[Result]:
    """With a `cleaner`, the groups are removed afterwards."""
    name = f"unimq-demo-{new_id()[:16]}"
    topic = mq.topic(name)
    failures = {"sms": {sign_up.user: sign_up.sms_failures for sign_up in _SIGN_UPS}, "email": {}}
    with ExitStack() as leftovers:
        services = {}
        for role in failures:
            services[role] = Service(topic.group(role, keys=["user.*.created"]), failures[role])
            if cleaner:
                leftovers.callback(_remove, cleaner, f"{name}/{role}")
        note(f"Publishing {len(_SIGN_UPS)} sign-ups to the topic {name}...")
        if cleaner:
            leftovers.callback(note, f"The topic {name} stays on the broker: unimq does not delete topics.")
        with ExitStack() as consumers:
            for service in services.values():
                consumers.enter_context(service.group.consume(service.handle, retry=_RETRY))
            for sign_up in _SIGN_UPS:
                for _ in range(sign_up.copies):
                    topic.publish({"user": sign_up.user}, key="user.eu.created", id=f"signup-{sign_up.user}")
            end = steady_time() + PATIENCE
            while steady_time() < end and not all(service.is_done() for service in services.values()):
                time.sleep(0.1)
        histories = {role: service.histories() for role, service in services.items()}
    return [
        Result(
            sign_up.user, sign_up.case, role, ", ".join(histories[role][sign_up.user]) or "unseen", expected
        )
        for sign_up in _SIGN_UPS
        for role, expected in (("sms", sign_up.sms_expected), ("email", "handled"))
    ]


def _remove(cleaner: Admin, path: str) -> None:
    try:
        remove(cleaner, cleaner.address(path))
    except unimq.Error as error:
        note(f"Left on the broker: {error}")
