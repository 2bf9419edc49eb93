"""What a handler is given."""

import builtins
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, overload

from unimq._model import content, payload
from unimq._model.errors import Reject, Unsupported
from unimq.record import Record

T = TypeVar("T")
Settle = Callable[[BaseException | None], None]

_EPOCH = datetime.fromtimestamp(0, UTC)


class RetryRequested(Exception):
    """The cause recorded for `Message.retry()`."""


class Message:
    __slots__ = (
        "_record",
        "_settle",
        "attempt",
        "body",
        "content_type",
        "headers",
        "id",
        "key",
        "order_key",
    )

    def __init__(self, record: Record, settle: Settle | None = None) -> None:
        self.id: str = record.id
        self.body: bytes = record.body
        self.key: str = record.key
        # A copy, so that a handler's changes do not reach a retry or a dead letter.
        self.headers: dict[str, str] = record.headers.copy()
        self.content_type: str | None = record.content_type or None
        self.order_key: str | None = record.order_key or None
        self.attempt: int = record.attempt
        self._record = record
        self._settle = settle

    @property
    def published_at(self) -> datetime:
        return _EPOCH + timedelta(milliseconds=self._record.published_at)

    @property
    def text(self) -> str:
        """The body, inflated and decoded as the message declares. A bad body raises `InvalidBody`."""
        return content.to_text(self.body, self._declared())

    @overload
    def json(self, type: None = None) -> Any: ...

    @overload
    def json(self, type: builtins.type[T]) -> T: ...

    def json(self, type: builtins.type[T] | None = None) -> Any:
        """The body parsed, and validated as `type` if one is given. A bad body raises `InvalidBody`."""
        data = content.to_json_source(self.body, self._declared())
        return payload.from_json(data) if type is None else payload.from_typed_json(data, type)

    def _declared(self) -> content.Declared:
        return content.declared(self.content_type, self.headers.get(content.ENCODING))

    def ack(self) -> None:
        """Settle a message from `receive` as done."""
        self._finish(None)

    def retry(self) -> None:
        """Settle a message from `receive` as failed, as if a handler had raised."""
        self._finish(RetryRequested("retry() was called"))

    def reject(self, why: str = "") -> None:
        """Settle a message from `receive` as a dead letter."""
        self._finish(Reject(why))

    def _finish(self, error: BaseException | None) -> None:
        if not self._settle:
            raise Unsupported(
                "only a message from receive() is settled by hand. A handler returns, or raises unimq.Reject"
            )
        self._settle(error)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"<{name} id={self.id!r} key={self.key!r} attempt={self.attempt}, {len(self.body)} bytes>"


class DeadLetter(Message):
    __slots__ = ("error", "failed_at", "reason")

    def __init__(self, record: Record, settle: Settle | None = None) -> None:
        super().__init__(record, settle)
        #: "failed", "rejected", "expired", "crashed" or "conflict".
        self.reason: str = record.reason
        self.error: str = record.error
        self.failed_at: datetime = _EPOCH + timedelta(milliseconds=record.failed_at)
