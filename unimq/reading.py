"""What queues, groups, broadcasts and dead letters have in common: being read."""

from collections.abc import Callable
from typing import Generic, TypeVar, cast

from unimq.address import Address
from unimq.checks import Duration, seconds, whole
from unimq.consumer import Consumer, check_handler
from unimq.engine import Engine
from unimq.errors import ConfigError
from unimq.intake import Intake
from unimq.message import Message
from unimq.publishing import Handle
from unimq.retry import Retry

M = TypeVar("M", bound=Message)

#: The most that every broker can be asked for.
MOST_PREFETCH = 30_000
_DEFAULT_RETRY = Retry()


class Reading(Handle, Generic[M]):
    def consume(
        self,
        handler: Callable[[M], object],
        *,
        concurrency: int = 1,
        prefetch: int | None = None,
        retry: Retry = _DEFAULT_RETRY,
    ) -> Consumer:
        """Call `handler` for each message, on up to `concurrency` threads. It is live on return.

        `prefetch` is how many messages the consumer holds at most, the running ones included.
        """
        check_handler(handler)
        prefetch = check_window(concurrency, prefetch)
        check_retry(retry)
        engine = self._client._engine
        consumer = Consumer(engine, self._subscribe(prefetch), handler, concurrency, retry)
        engine.start(consumer)
        return consumer

    def receive(
        self, max_messages: int = 1, *, timeout: Duration = 5, retry: Retry = _DEFAULT_RETRY
    ) -> list[M]:
        """Wait up to `timeout` for messages, and return early with what there is. Settle each one."""
        whole(max_messages, "max_messages", most=MOST_PREFETCH)
        limit = seconds(timeout, "timeout")
        check_retry(retry)
        return cast(
            list[M], self._client._engine.puller(self._pull_source()).receive(max_messages, limit, retry)
        )

    def _subscribe(self, prefetch: int) -> Intake:
        return self._client._engine.subscribe(self._address, prefetch)

    def _pull_source(self) -> Address | Intake:
        return self._address

    def _released(self) -> Engine:
        """The engine, holding back nothing of this source."""
        engine = self._client._engine
        engine.release_prefetched(self._address)
        return engine


def check_window(concurrency: int, prefetch: int | None) -> int:
    whole(concurrency, "concurrency", most=MOST_PREFETCH // 2)
    if prefetch is None:
        return max(32, 2 * concurrency)
    if whole(prefetch, "prefetch", most=MOST_PREFETCH) < concurrency:
        raise ConfigError(f"prefetch={prefetch} would keep concurrency={concurrency} from being reached")
    return prefetch


def check_retry(retry: object) -> None:
    if not isinstance(retry, Retry):
        raise ConfigError(f"retry must be a unimq.Retry, such as Retry(times=0), not {type(retry).__name__}")
