"""Conversations with a master that go on beside a subscription's polls, and never hold those up.

Each is a generator, which yields the requests that it has sent and is resumed with their replies.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

from unimq_rocketmq.remoting import Channel, Reply, Request

T = TypeVar("T")
Steps = Generator[Sequence[Request], list[Reply], T]


class Chore:
    def __init__(self, channel: Channel, steps: Steps[None]) -> None:
        self._channel, self._steps = channel, steps
        self._requests: Sequence[Request] | None = next(steps, None)

    def advance(self) -> bool:
        """Go on as far as the replies allow. False once it has ended."""
        try:
            while self._requests is not None and all(request.reply for request in self._requests):
                self._requests = self._steps.send([it.reply for it in self._requests if it.reply])
        except StopIteration:
            self._requests = None
        return self._requests is not None

    def complete(self) -> None:
        while self.advance():
            for request in self._requests or ():
                self._channel.wait(request)


def run(channel: Channel, steps: Steps[T]) -> T:
    """For a caller who can wait."""
    try:
        requests = next(steps)
        while True:
            requests = steps.send([channel.wait(request) for request in requests])
    except StopIteration as end:
        result: T = end.value
        return result
