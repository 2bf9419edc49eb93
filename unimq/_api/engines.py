"""What lies behind a client, threaded or asyncio: an engine for each process that uses it."""

import os
import threading
from collections.abc import Callable
from typing import Self

from unimq._api.exits import close_at_exit
from unimq._engine.engine import Engine
from unimq._engine.events import tell
from unimq._model.address import Address, check_name, parse_path
from unimq._model.checks import Duration, seconds
from unimq._model.clock import REAL_TIME, Clock
from unimq._model.errors import Closed, ConfigError


class Engines:
    """A forked child gets an engine of its own, and leaves its parent's sockets and locks alone."""

    def __init__(self, new_engine: Callable[[], Engine]) -> None:
        self._new_engine = new_engine
        first = new_engine()
        self.name = str(first.connector)
        self.prefix = first.connector.prefix
        self.closed = False
        self.on_close: list[Callable[[], object]] = []
        self._by_pid = {os.getpid(): first}
        self._starting: dict[int, threading.Lock] = {}
        self._cancel_exit = close_at_exit(self.close)
        tell(lambda observer: observer.opened(self.prefix, self.close))

    @classmethod
    def connect(
        cls,
        url: str | None,
        dedup: str | None,
        dedup_window: Duration,
        timeout: Duration,
        clock: Clock = REAL_TIME,
    ) -> Self:
        url = os.environ.get("UNIMQ_URL") if url is None else url
        if not url:
            raise ConfigError("no broker URL: pass one to connect(), or set UNIMQ_URL")
        dedup = os.environ.get("UNIMQ_DEDUP_URL", "") if dedup is None else dedup
        window = seconds(dedup_window, "dedup_window", zero=False)
        limit = seconds(timeout, "timeout", zero=False)
        # Unlike a partial, a closure does not show the URLs in its repr.
        engines = cls(lambda: Engine(url, dedup, window, limit, clock))
        try:
            engines.current.ping(retry=False)
        except BaseException:
            engines.close(0)
            raise
        return engines

    @property
    def current(self) -> Engine:
        pid = os.getpid()
        if pid not in self._by_pid:
            with self._starting.setdefault(pid, threading.Lock()):
                if self.closed:
                    raise Closed("the client is closed")
                if pid not in self._by_pid:
                    self._by_pid[pid] = self._new_engine()
                    self._cancel_exit = close_at_exit(self.close)
        return self._by_pid[pid]

    def queue(self, name: str, ordered: bool) -> Address:
        return Address("queue", self.prefix + check_name(name, "queue"), ordered=bool(ordered))

    def topic(self, name: str) -> Address:
        return Address("topic", self.prefix + check_name(name, "topic"))

    def source(self, path: str) -> Address:
        return parse_path(path, self.prefix)

    def close(self, timeout: float = 30) -> None:
        self.closed = True
        self._cancel_exit()
        try:
            if engine := self._by_pid.get(os.getpid()):
                engine.close(timeout)
        finally:
            for listener in self.on_close:
                listener()

    def __repr__(self) -> str:
        return f"{self.name}{', closed' if self.closed else ''}"
