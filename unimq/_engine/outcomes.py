"""How the handlers ended whose messages the broker has taken back meanwhile.

Such a message comes again. If its handler then ran again, and lost it again, there would be no end.
"""

import hashlib
from typing import NamedTuple

from unimq._engine.scheduler import Job
from unimq._model.address import Address
from unimq.port import Deadline

_MOST_KEPT = 1000
_KEPT_FOR = 3600.0


class Outcome(NamedTuple):
    attempt: int
    #: None for a success.
    error: BaseException | None
    kept: Deadline


def content_token(address: Address, job: Job) -> str:
    """The same for each delivery and attempt of one publication."""
    record, date = job.record, 0 if job.dated_here else job.record.published_at
    name = f"{address.path}\n{record.id}\n{date}\n{record.sweep}\n".encode()
    return hashlib.blake2b(name + record.body, digest_size=16).hexdigest()


class Outcomes:
    def __init__(self) -> None:
        self._known: dict[str, Outcome] = {}

    def remember(self, address: Address, job: Job, error: BaseException | None) -> None:
        self._known[content_token(address, job)] = Outcome(job.record.attempt, error, Deadline(_KEPT_FOR))
        for token in list(self._known)[:-_MOST_KEPT]:
            self._known.pop(token, None)

    def take(self, address: Address, job: Job) -> Outcome | None:
        """The outcome of this attempt or, where attempts are counted in place, of a later one."""
        outcome = self._known.pop(content_token(address, job), None) if self._known else None
        return outcome if outcome and outcome.attempt >= job.record.attempt and outcome.kept.left else None
