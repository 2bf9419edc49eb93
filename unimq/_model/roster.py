"""What the clients of one queue or group tell each other through its note. docs/formats.md describes it.

Every change is safe to apply twice. Times are milliseconds since the epoch.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from unimq._model.errors import ConfigError

#: The dedup scope of format 1, which every broker shared.
UNSCOPED = ""
#: The last filters that nobody reads with any more are kept, for a process that is restarting.
_UNUSED_KEPT = 8


@dataclass
class Roster:
    #: The text of the filter that was declared last.
    newest: str = ""
    #: For each filter's text, the clients that read with it, and when each counts as dead.
    readers: dict[str, dict[str, int]] = field(default_factory=dict)
    #: Sets this source's dedup keys apart from those of its namesakes on other brokers.
    scope: str = ""
    #: The scopes whose IDs count as handled here too, and when each was last in use.
    earlier: dict[str, int] = field(default_factory=dict)
    #: What a later release has added, which an earlier one beside it must not erase.
    others: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, note: str) -> Self:
        try:
            fields = json.loads(note or "{}")
            known = {name: fields.pop(name) for name in _FIELDS if name in fields}
            return cls(**known, others={**fields})
        except (ValueError, TypeError):
            raise ConfigError(f"a note on the broker was not written by unimq: {note!r:.80}") from None

    def __str__(self) -> str:
        fields = {name: value for name in _FIELDS if (value := getattr(self, name))}
        return json.dumps(self.others | fields, separators=(",", ":"))

    def enrol(self, client: str, filters: Collection[str], until: int) -> None:
        """The client now reads with just these."""
        for clients in self.readers.values():
            clients.pop(client, None)
        for text in sorted(filters):
            self.readers[text] = self.readers.pop(text, {}) | {client: until}
        for text in [text for text, clients in self.readers.items() if not clients][:-_UNUSED_KEPT]:
            del self.readers[text]

    def bury(self, before: int) -> None:
        """Remove the clients that counted as dead by then."""
        for text, clients in self.readers.items():
            self.readers[text] = {client: until for client, until in clients.items() if until > before}

    @property
    def running(self) -> set[str]:
        return {text for text, clients in self.readers.items() if clients}

    @property
    def renewals(self) -> set[tuple[str, int]]:
        return {entry for clients in self.readers.values() for entry in clients.items()}

    def inherit(self, scopes: Iterable[tuple[str, int]]) -> None:
        for scope, used_at in scopes:
            if scope == UNSCOPED or scope != self.scope:
                self.earlier[scope] = max(used_at, self.earlier.get(scope, 0))


_FIELDS = ("newest", "readers", "scope", "earlier")
