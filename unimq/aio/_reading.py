"""Being read, for asyncio."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from unimq._api import dead_letters, message
from unimq._api.message import Settle
from unimq._api.publishing import Handle
from unimq._api.reading import DEFAULT_RETRY, check_consume, check_receive
from unimq._engine.engine import Source
from unimq._engine.handlers import check_handler
from unimq._model.address import Address
from unimq._model.checks import Duration
from unimq._model.retry import Retry
from unimq.aio._bridge import Bridge
from unimq.aio._consumer import Consumer
from unimq.aio._state import ClientState
from unimq.aio._tasks import HandlerTasks
from unimq.port import Depth
from unimq.record import Record

M = TypeVar("M", bound=message.Message)
R = TypeVar("R", bound="Message")


class Message(message.Message):
    """A message from `receive`. Settling it may wait for Redis, so it is awaited."""

    def __init__(self, record: Record, settle: Settle, bridge: Bridge) -> None:
        super().__init__(record, settle)
        self._bridge = bridge
        self._settled = False

    async def ack(self) -> None:  # type: ignore[override]
        await self._once(super().ack)

    async def retry(self) -> None:  # type: ignore[override]
        await self._once(super().retry)

    async def reject(self, why: str = "") -> None:  # type: ignore[override]
        await self._once(partial(super().reject, why))

    async def _once(self, settle: Callable[[], None]) -> None:
        # A later settlement does nothing, even when the client has no thread left to run it on.
        if not self._settled:
            await self._bridge.call(settle)
            self._settled = True


class DeadLetter(Message, message.DeadLetter):
    pass


class AsyncHandle(Handle):
    def __init__(self, state: ClientState, address: Address) -> None:
        super().__init__(state.engines, address)
        self._state = state
        self._bridge = state.bridge


class AsyncReading(AsyncHandle, Generic[M, R]):
    #: What a handler gets, and what `receive` gives.
    _message: type[M]
    _received: type[R]

    @property
    def _source(self) -> Source:
        return self._address

    async def consume(
        self,
        handler: Callable[[M], object],
        *,
        concurrency: int = 1,
        prefetch: int | None = None,
        retry: Retry = DEFAULT_RETRY,
    ) -> Consumer:
        """Run an `async def` handler on this loop, or a plain one on threads, up to `concurrency` at once."""
        check_handler(handler, may_be_async=True)
        window, state = check_consume(concurrency, prefetch, retry), self._state
        state.check_open()
        subscription = await self._bridge.call(
            lambda: self._engines.current.subscribe(self._source, window, concurrency),
            undo=lambda late: late.close_unless_shared(0),
        )
        state.check_open()
        tasks = HandlerTasks(
            self._bridge, subscription, handler, self._message, concurrency, retry, state.consumers.discard
        )
        state.consumers.add(tasks)
        return Consumer(state, tasks)

    async def receive(
        self, max_messages: int = 1, *, timeout: Duration = 5, retry: Retry = DEFAULT_RETRY
    ) -> list[R]:
        """Wait up to `timeout` for messages, and return early with what there is. Settle each one."""
        limit, cancelled = check_receive(max_messages, timeout, retry), threading.Event()
        receiver = self._engines.current.receiver(self._source)
        try:
            received = await self._bridge.call(
                lambda: receiver.take(max_messages, limit, retry, cancelled.is_set), undo=receiver.put_back
            )
        finally:
            cancelled.set()
        return [self._received(each.record, each, self._bridge) for each in received]


class DeadLetters(AsyncReading[message.DeadLetter, DeadLetter]):
    _message = message.DeadLetter
    _received = DeadLetter

    @property
    def _blocking(self) -> dead_letters.DeadLetters:
        return dead_letters.DeadLetters(self._engines, self._address)

    async def peek(self, limit: int = 100) -> list[message.DeadLetter]:
        return await self._bridge.call(lambda: self._blocking.peek(limit))

    async def depth(self) -> Depth:
        return await self._bridge.call(self._blocking.depth)

    async def replay(self, ids: Iterable[str] | None = None) -> int:
        return await self._bridge.call(lambda: self._blocking.replay(ids))

    async def purge(self, ids: Iterable[str] | None = None) -> int:
        return await self._bridge.call(lambda: self._blocking.purge(ids))
