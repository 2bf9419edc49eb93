"""What queues, groups, broadcasts and dead letters have in common: being read."""

from collections.abc import Callable
from typing import Generic, TypeVar

from unimq._api.consumer import Consumer
from unimq._api.message import Message
from unimq._api.publishing import Handle
from unimq._engine.engine import Engine, Source
from unimq._engine.handlers import check_handler
from unimq._engine.threads import HandlerThreads
from unimq._model.checks import Duration, seconds, whole
from unimq._model.errors import ConfigError
from unimq._model.retry import Retry

M = TypeVar("M", bound=Message)

#: The most that every broker can be asked for.
MOST_PREFETCH = 30_000
DEFAULT_RETRY = Retry()


class Reading(Handle, Generic[M]):
    _message: type[M]

    def consume(
        self,
        handler: Callable[[M], object],
        *,
        concurrency: int = 1,
        prefetch: int | None = None,
        retry: Retry = DEFAULT_RETRY,
    ) -> Consumer:
        """Call `handler` for each message, on up to `concurrency` threads. It is live on return.

        `prefetch` is how many messages the consumer holds at most, the running ones included.
        """
        check_handler(handler, may_be_async=False)
        prefetch = check_consume(concurrency, prefetch, retry)
        engine = self._engines.current
        subscription = engine.subscribe(self._source, prefetch, concurrency)
        engine.start(threads := HandlerThreads(subscription, handler, self._message, concurrency, retry))
        return Consumer(engine, threads)

    def receive(
        self, max_messages: int = 1, *, timeout: Duration = 5, retry: Retry = DEFAULT_RETRY
    ) -> list[M]:
        """Wait up to `timeout` for messages, and return early with what there is. Settle each one."""
        limit = check_receive(max_messages, timeout, retry)
        received = self._engines.current.receiver(self._source).take(max_messages, limit, retry)
        return [self._message(each.record, each) for each in received]

    @property
    def _source(self) -> Source:
        return self._address

    def _released(self) -> Engine:
        """The engine, holding back nothing of this source."""
        engine = self._engines.current
        engine.release_prefetched(self._address)
        return engine


def check_consume(concurrency: int, prefetch: int | None, retry: Retry) -> int:
    """Returns the prefetch to use."""
    _check_retry(retry)
    whole(concurrency, "concurrency", most=MOST_PREFETCH // 2)
    if prefetch is None:
        return max(32, 2 * concurrency)
    if whole(prefetch, "prefetch", most=MOST_PREFETCH) < concurrency:
        raise ConfigError(f"prefetch={prefetch} would keep concurrency={concurrency} from being reached")
    return prefetch


def check_receive(max_messages: int, timeout: Duration, retry: Retry) -> float:
    """Returns the timeout in seconds."""
    whole(max_messages, "max_messages", most=MOST_PREFETCH)
    _check_retry(retry)
    return seconds(timeout, "timeout")


def _check_retry(retry: object) -> None:
    if not isinstance(retry, Retry):
        raise ConfigError(f"retry must be a unimq.Retry, such as Retry(times=0), not {type(retry).__name__}")
