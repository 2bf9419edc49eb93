"""Where messages go and come from."""

import re
from typing import Literal, NamedTuple

from unimq._model.errors import ConfigError

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


class Address(NamedTuple):
    kind: Literal["queue", "topic", "group", "broadcast"]
    #: The queue's name, or the topic's.
    name: str
    group: str = ""
    #: The dead letters of that queue or group, rather than its messages.
    dead: bool = False
    ordered: bool = False
    #: Key patterns that a broker may pre-filter by. The core checks again.
    keys: tuple[str, ...] = ("#",)
    #: Opened by its path alone. Its settings are unknown, so it is never declared.
    never_declare: bool = False
    #: The whole filter that it was opened with, as text. Only the core reads it.
    filter: str = ""

    @property
    def path(self) -> str:
        """`jobs` or `signups/sms`."""
        return f"{self.name}/{self.group}" if self.group else self.name

    @property
    def identity(self) -> tuple[str, str, str]:
        """The same for a source and its dead letters, whatever settings they were opened with."""
        return self.kind, self.name, self.group

    @property
    def source(self) -> "Address":
        return self._replace(dead=False)

    @property
    def dead_letters(self) -> "Address":
        return self._replace(dead=True)

    def __str__(self) -> str:
        return f"{'the dead letters of ' if self.dead else ''}{self.kind} {self.path!r}"


def check_name(name: object, kind: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"bad {kind} name {name!r:.120}: use 1 to 100 of the characters A-Z a-z 0-9 _ - .")
    return name


def parse_path(path: object, prefix: str) -> Address:
    if isinstance(path, str) and "/" in path:
        topic, _, group = path.partition("/")
        return Address(
            "group", prefix + check_name(topic, "topic"), check_name(group, "group"), never_declare=True
        )
    return Address("queue", prefix + check_name(path, "queue"), never_declare=True)
