"""Records to and from STOMP headers."""

import re
from contextlib import suppress

from unimq import wire
from unimq.record import Record, time_or_zero

#: The broker acts on these, or writes them.
_BROKERS = frozenset(
    """
    ack amq-msg-type browser content-length content-type destination dlqDeliveryFailureCause expires
    message-id original-destination originalExpiration persistent priority receipt redelivered
    scheduledJobId subscription timestamp transaction transformation transformation-error type
    """.split()
)
_BROKERS_PREFIXES = ("JMS", "AMQ_", "__AMQ", "activemq.")
#: stomp.py does not escape names.
_PLAIN_NAME = re.compile(r"[\w.-]{1,255}", re.ASCII)
#: The broker rewrites any other reply-to.
_DESTINATION = re.compile(r"/(remote-temp-)?(queue|topic)/[\w.:-]+", re.ASCII)
#: In a message's ID, this follows the ID of the connection that sent it, if that spoke STOMP.
_STOMP_SESSION = ":-1:"
#: The ID of a message that the scheduler has repeated or listed. Its job's ID still names the sender.
_SCHEDULERS_ID = re.compile(r":0:0:\d+\Z")
_CHARSET = re.compile(r"(;\s*charset\s*=)(?!\s*\"?utf-8\b)[^;]*", re.IGNORECASE)
_LONGEST_VALUE = 9900
_NO_CONTENT = (
    "it came with no content. It is a JMS MapMessage, ObjectMessage or StreamMessage, which STOMP "
    "does not carry, or an empty TextMessage. Send a BytesMessage, or a TextMessage with text"
)


def _is_brokers(name: str) -> bool:
    return name in _BROKERS or name.startswith(_BROKERS_PREFIXES)


def _fits_value(value: str) -> bool:
    if "\0" in value:
        return False
    return len(value) < 2000 or len(value.encode()) + sum(map(value.count, "\\:\r\n")) < _LONGEST_VALUE


def _fits_property(value: str) -> bool:
    """OpenWire garbles an emoji in a property, and the broker's store is OpenWire too."""
    return _fits_value(value) and (value.isascii() or max(value) <= "\uffff")


def _fits(name: str, value: str) -> bool:
    if name == "reply-to" and not _DESTINATION.fullmatch(value):
        return False
    return bool(_PLAIN_NAME.fullmatch(name)) and not _is_brokers(name) and _fits_property(value)


def encode(record: Record, connection_id: str = "") -> tuple[dict[str, str], bytes]:
    has_key, has_type = _fits_value(record.key), _fits_property(record.content_type)
    # Only the broker can set a JMS message ID, so ours is a property. Its own names the sender, which
    # tells our message from a copy. The timestamp would not do, as a plugin of the broker's can rewrite it.
    mark = connection_id + _STOMP_SESSION
    headers, body = wire.pack(
        record, _fits, has_id=False, has_key=has_key, has_content_type=has_type, id_mark=mark
    )
    headers["persistent"] = "true"
    headers["content-length"] = str(len(body))
    if record.key and has_key:
        headers["type"] = record.key
    if record.content_type and has_type:
        headers["content-type"] = record.content_type
    return headers, body


def decode(headers: dict[str, str], body: bytes) -> Record:
    content_type = headers.get("content-type", "")
    if "content-length" not in headers:
        body = _from_java_text(body)
        # The broker has turned the text into UTF-8, whatever its sender declared.
        content_type = _CHARSET.sub(r"\1utf-8", content_type) or "text/plain; charset=utf-8"
    record = Record(headers.get("message-id", ""), body, headers.get("type", ""), {}, content_type)
    fields = {name: value for name, value in headers.items() if not _is_brokers(name)}
    job = headers.get("scheduledJobId")
    wire.unpack(record, fields, first_id=job if job and _SCHEDULERS_ID.search(record.id) else "")
    record.published_at = record.published_at or sent_at(headers)
    if lacks_content(headers, body):
        record.unreadable = _NO_CONTENT
    return record


def lacks_content(headers: dict[str, str], body: bytes) -> bool:
    """Then the broker's original may be the only one with the content, and must outlive our copy.

    Asking the broker to transform such messages would make it deserialize an ObjectMessage.
    """
    return not body and "content-length" not in headers


def sent_at(headers: dict[str, str]) -> int:
    with suppress(ValueError):
        return time_or_zero(int(headers.get("timestamp", "")))
    return 0


def _from_java_text(body: bytes) -> bytes:
    """Older versions send a TextMessage in Java's modified UTF-8: NUL in two bytes, an emoji in six."""
    try:
        halves = body.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16").encode()
    except UnicodeError:
        return body
