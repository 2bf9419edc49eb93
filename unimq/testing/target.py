"""A broker that a user has chosen: one to start, or one that is running."""

import re
from dataclasses import dataclass, field
from typing import Self

from unimq import ConfigError
from unimq.adapter import Adapter, adapters, find_adapter, load
from unimq.port import Endpoint
from unimq.testing.runtime import is_in_process


@dataclass(frozen=True)
class Target:
    #: Its name in test IDs and tables.
    label: str
    #: Its adapter's name.
    broker: str
    #: The user's own server. Without it, one is started.
    url: str = field(default="", repr=False)
    #: That URL's hosts.
    endpoints: list[Endpoint] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def parse(cls, name_or_url: str) -> Self:
        if _is_name(name_or_url):
            return cls.named(name_or_url, "Give a URL, or one of:")
        return cls.at(name_or_url)

    @classmethod
    def named(cls, name: str, advice: str) -> Self:
        """`advice` leads up to the list of known names."""
        if name not in adapters():
            # Anything but a name may hold a password.
            shown = f" {name!r}" if _is_name(name) else ""
            raise ConfigError(f"unknown broker{shown}. {advice} {', '.join(sorted(adapters()))}")
        return cls(name, name)

    @classmethod
    def at(cls, url: str) -> Self:
        broker, endpoints = find_adapter(url)
        # So that a missing client library is told now.
        adapters()[broker].connection_class()
        return cls(",".join(map(str, endpoints)), broker, url, endpoints)

    @property
    def adapter(self) -> Adapter:
        return adapters()[self.broker]

    @property
    def prefix(self) -> str:
        """What its URL puts before every name."""
        return self.endpoints[0].prefix if self.endpoints else ""

    @property
    def in_process(self) -> bool:
        return is_in_process(self.broker)

    @property
    def can_replicate(self) -> bool:
        return True in load(self.adapter.server, self.adapter.requirement).replicated_as


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]*", text))
