"""What an asyncio client shares with the objects that it hands out."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from unimq._api.engines import Engines
from unimq._engine.detours import Destination
from unimq._engine.subscription import Subscription
from unimq._model.errors import Closed
from unimq.aio._bridge import Bridge
from unimq.aio._tasks import HandlerTasks


class ClientState:
    def __init__(self, engines: Engines, bridge: Bridge) -> None:
        self.engines = engines
        self.bridge = bridge
        self.consumers: set[HandlerTasks] = set()
        #: Publishers that found a destination's window full go on in the order that they came.
        self.waiting_for_room: defaultdict[Destination, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.closing: asyncio.Task[None] | None = None

    def check_open(self) -> None:
        if self.closing:
            raise Closed("the client is closed")

    async def await_closing(self, closing: asyncio.Task[None]) -> None:
        """A handler cannot wait for its own end, and a cancelled caller must not leave things half closed."""
        if not self.engines.current.handled_here:
            await asyncio.shield(closing)

    async def close_consumers(self, chosen: Callable[[Subscription], bool], timeout: float) -> None:
        for closing in [each.start_closing(timeout) for each in self.consumers if chosen(each.subscription)]:
            await self.await_closing(closing)
