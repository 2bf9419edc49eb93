"""Queues, topics, groups and broadcasts, for asyncio."""

import asyncio
from collections.abc import AsyncIterable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Self, Unpack

from unimq._api import message
from unimq._api.outgoing import PublishOptions
from unimq._api.publishing import one_record, publish_many, submit_records
from unimq._api.routing import Durable, declare_group, open_broadcast
from unimq._engine.detours import destination
from unimq._engine.subscription import Subscription
from unimq._model.checks import Duration, seconds
from unimq._model.errors import Closed
from unimq._model.filter import Filter
from unimq._model.headers import Headers
from unimq.aio._bridge import start_closing
from unimq.aio._reading import AsyncHandle, AsyncReading, DeadLetters, Message
from unimq.aio._state import ClientState
from unimq.port import Depth


class AsyncPublishing(AsyncHandle):
    async def publish(self, body: object, **options: Unpack[PublishOptions]) -> str:
        """Send a message and wait until the broker has stored it. Returns its ID."""
        return await (await self.submit(body, **options))

    async def submit(self, body: object, **options: Unpack[PublishOptions]) -> asyncio.Future[str]:
        """Waits only while too many messages are unconfirmed. Await the result for the confirmation."""
        self._bridge.check_loop()
        engine, line = self._engines.current, self._state.waiting_for_room[destination(self._address)]
        records, send_queue = [one_record(body, options, engine.clock)], engine.send_queue
        if line.locked() or not send_queue.has_room(self._address):
            end = self._bridge.loop.time() + send_queue.timeout
            async with line:
                while not send_queue.has_room(self._address):
                    left = end - self._bridge.loop.time()
                    await self._bridge.watch(send_queue.when_room(self._address, left))
        return self._bridge.watch(submit_records(engine, self._address, records, wait_for_room=False))

    async def publish_many(self, items: Iterable[object] | AsyncIterable[object]) -> list[str]:
        """Publish bodies or `Outgoing`s in batches. A plain iterable is read on another thread."""
        loop = self._bridge.loop
        ended: Future[None] = Future()

        def read(source: AsyncIterable[object]) -> Iterator[object]:
            iterator, end = aiter(source), object()

            async def following() -> object:
                return await anext(iterator, end)

            while not ended.done():
                asked: Future[Any] = asyncio.run_coroutine_threadsafe(following(), loop)
                # An idle source must not hold this thread, and with it the client's closing.
                wait([asked, ended, self._bridge.closing], return_when=FIRST_COMPLETED)
                if asked.cancel():
                    raise Closed("the client is closed")
                if (item := asked.result()) is end:
                    return
                yield item

        source = read(items) if isinstance(items, AsyncIterable) else items
        try:
            return await self._bridge.call(
                lambda: publish_many(self._engines.current, self._address, source, ended.done)
            )
        finally:
            ended.set_result(None)


class AsyncDurable(AsyncReading[message.Message, Message]):
    _message = message.Message
    _received = Message

    @property
    def _blocking(self) -> Durable:
        return Durable(self._engines, self._address)

    @property
    def dead_letters(self) -> DeadLetters:
        return DeadLetters(self._state, self._address.dead_letters)

    async def depth(self) -> Depth:
        return await self._bridge.call(self._blocking.depth)

    async def purge(self) -> int:
        return await self._bridge.call(self._blocking.purge)

    async def delete(self) -> None:
        """Remove it from the broker with its messages and dead letters, closing this client's consumers."""
        await self._bridge.call(self._blocking.delete)
        await self._state.close_consumers(lambda subscription: subscription.loop.stopped, 0)


class Queue(AsyncPublishing, AsyncDurable):
    """Point to point. It is declared when it is first used."""


class Group(AsyncDurable):
    """A durable share of a topic. Its members divide the work."""


class Broadcast(AsyncReading[message.Message, Message]):
    """This instance's own copy of a topic, from now until it closes."""

    _message = message.Message
    _received = Message

    def __init__(self, state: ClientState, subscription: Subscription) -> None:
        super().__init__(state, subscription.address)
        self._subscription = subscription
        self._closing: asyncio.Task[None] | None = None

    @property
    def _source(self) -> Subscription:
        return self._subscription

    async def close(self, timeout: Duration = 30) -> None:
        self._bridge.check_loop()
        self._closing = self._closing or start_closing(self._close(seconds(timeout, "timeout")))
        await self._state.await_closing(self._closing)

    async def _close(self, timeout: float) -> None:
        if not self._subscription.loop.stopped:
            await self._state.close_consumers(lambda each: each is self._subscription, timeout)
            await self._bridge.call(lambda: self._engines.current.close_broadcast(self._subscription, 0))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Topic(AsyncPublishing):
    """Copies each message to every matching group and broadcast."""

    async def group(
        self,
        name: str,
        keys: Iterable[str] | None = None,
        headers: Headers | None = None,
        where: str | None = None,
        ordered: bool = False,
    ) -> Group:
        """Declare a group. It collects from now on, with or without consumers."""
        address = await self._bridge.call(
            lambda: declare_group(self._engines, self._address, name, Filter(keys, headers, where), ordered)
        )
        return Group(self._state, address)

    async def broadcast(
        self, keys: Iterable[str] | None = None, headers: Headers | None = None, where: str | None = None
    ) -> Broadcast:
        subscription = await self._bridge.call(
            lambda: open_broadcast(self._engines, self._address, Filter(keys, headers, where)),
            undo=lambda late: self._engines.current.close_broadcast(late, 0),
        )
        return Broadcast(self._state, subscription)
