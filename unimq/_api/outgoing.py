"""From what a user publishes to a record: encoding and limits."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TypedDict

from unimq._api.message import Message
from unimq._engine.keys import echo_for
from unimq._model import content
from unimq._model.checks import MAX_DELAY, Duration, seconds
from unimq._model.clock import REAL_TIME, Clock
from unimq._model.errors import InvalidMessage
from unimq._model.headers import Headers, header_texts, utf8
from unimq._model.payload import to_json
from unimq._model.retry import due_time
from unimq.record import Record, new_id

MAX_BODY = 4_000_000
MAX_KEY = 255


class PublishOptions(TypedDict, total=False):
    key: str | None
    content_type: str | None
    headers: Headers | None
    id: str | None
    order_key: str | None
    delay: Duration | None
    ttl: Duration | None


@dataclass(slots=True)
class Outgoing:
    """One item for `publish_many`, with the options of `publish`.

    If `body` is a received `Message`, the options that are not given here are that message's.
    """

    body: object
    _: KW_ONLY
    key: str | None = ""
    #: Left out, it follows from the body's type. With None, bytes have none, as in `Message.content_type`.
    content_type: str | None = ""
    headers: Headers | None = None
    id: str | None = None
    order_key: str | None = None
    delay: Duration | None = None
    ttl: Duration | None = None


def to_record(message: Outgoing, clock: Clock = REAL_TIME) -> Record:
    """Raises `InvalidMessage` if it breaks a limit."""
    if isinstance(message.body, Message):
        return _republished(message.body, message, clock)
    headers = {} if message.headers is None else header_texts(message.headers, InvalidMessage)
    body, content_type = _encode_body(message.body, message.content_type, headers)
    if len(body) > MAX_BODY:
        raise InvalidMessage(f"the body is {len(body):,} bytes; the limit is {MAX_BODY:,}")
    record = Record(
        new_id() if message.id is None else _short_text(message.id, "id"),
        body,
        "" if message.key in ("", None) else _short_text(message.key, "key"),
        headers,
        content_type,
        clock.now_ms(),
        "" if message.order_key is None else _short_text(message.order_key, "order_key"),
    )
    if message.ttl is not None:
        record.expires = clock.after(seconds(message.ttl, "ttl", zero=False, error=InvalidMessage))
    if message.delay is not None and (
        delay := seconds(message.delay, "delay", most=MAX_DELAY, error=InvalidMessage)
    ):
        if record.order_key:
            raise InvalidMessage("order_key and delay exclude each other: a delay would change the order")
        record.due = due_time(clock, delay, record.expires)
    return record


def _republished(received: Message, given: Outgoing, clock: Clock) -> Record:
    message = replace(
        given,
        body=received.body,
        key=received.key if given.key == "" else given.key,
        content_type=received.content_type if given.content_type == "" else given.content_type,
        # Another service's message that is seen among the dead letters or moved may have no ID yet.
        id=(received.id or None) if given.id is None else given.id,
        order_key=received.order_key if given.order_key is None else given.order_key,
    )
    record = to_record(message, clock)
    if record.id == received.id:
        # Here too, because a thread that a handler hands work to has no handler's context.
        record.echo = echo_for(received._record)  # noqa: SLF001
    if given.headers is None:
        # Another service's headers, or ours with a trace added, can be past the limit.
        record.headers = header_texts(received.headers, InvalidMessage, limited=False)
    elif content.ENCODING in received.headers:
        # It describes the body, which stays.
        record.headers.setdefault(content.ENCODING, received.headers[content.ENCODING])
    return record


def _encode_body(body: object, content_type: str | None, headers: dict[str, str]) -> tuple[bytes, str]:
    """Also removes from `headers` an encoding that was passed on from another message."""
    if content_type not in ("", None):
        content_type = _short_text(content_type, "content_type")
        if not content_type.isprintable():
            raise InvalidMessage("content_type must be printable text")
    if isinstance(body, bytes | bytearray | memoryview):
        data = bytes(body)
        if content.ENCODING in headers and content.lacks_compression(data, headers[content.ENCODING]):
            del headers[content.ENCODING]
        return data, "application/octet-stream" if content_type == "" else content_type or ""
    if isinstance(body, str):
        text, usual_type = body, "text/plain; charset=utf-8"
    else:
        text, usual_type = to_json(body), "application/json"
    data = content.from_text(text, content_type) if content_type else utf8(text, "the body")
    content_type = content_type or usual_type
    if content.ENCODING in headers and content.misreads(data, text, content_type, headers[content.ENCODING]):
        del headers[content.ENCODING]
    return data, content_type


def _short_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidMessage(f"{name} must be text, not {type(value).__name__}")
    size = len(utf8(value, name))
    if not 0 < size <= MAX_KEY:
        raise InvalidMessage(f"{name} is {size:,} bytes; it must be 1 to {MAX_KEY}")
    return str.__str__(value)
