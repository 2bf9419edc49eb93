"""RocketMQ's remoting protocol: requests and replies over one socket."""

import base64
import hmac
import itertools
import json
import re
import selectors
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from unimq.net import Network
from unimq.port import Endpoint, Error, Missing, Refused, Unavailable, steady_time

Fields = Mapping[str, object]

#: The most messages that the broker gives for one request.
BATCH = 32
#: A server that has said nothing for this many seconds of a wait is looked into.
QUIET = 0.5
_PREFIX = struct.Struct(">II")
_VERSION = 479
_IS_REPLY = 1
#: One POP reply can hold 32 messages of the largest size.
_LARGEST_FRAME = 33 * 4 * 1024 * 1024
_LARGEST_HEADER = 1024 * 1024
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Code(IntEnum):
    PULL = 11
    GET_OFFSET = 14
    SET_OFFSET = 15
    CREATE_TOPIC = 17
    SETTINGS = 26
    STATISTICS = 28
    OFFSET_AT = 29
    MAX_OFFSET = 30
    MIN_OFFSET = 31
    UNREGISTER = 35
    LOCK = 41
    UNLOCK = 42
    ROUTE = 105
    CLUSTER = 106
    CREATE_GROUP = 200
    TOPICS = 206
    DELETE_GROUP = 207
    DELETE_TOPIC = 215
    DELETE_ROUTE = 216
    SEND = 310
    SEND_BATCH = 320
    GET_TOPIC = 351
    GET_GROUP = 352
    REPLICAS = 907
    SYNC_STATE = 1006
    EPOCHS = 1007
    POP = 200050
    CHANGE_LEASE = 200053
    BATCH_ACK = 200151


class Status(IntEnum):
    OK = 0
    BUSY = 2
    UNKNOWN_REQUEST = 3
    NOT_FLUSHED = 10
    NO_REPLICA = 11
    NOT_COPIED = 12
    ILLEGAL_MESSAGE = 13
    DENIED = 16
    NO_TOPIC = 17
    PULL_EMPTY = 19
    PULL_AGAIN = 20
    PULL_MOVED = 21
    NO_OFFSET = 22
    NO_GROUP = 26
    BAD_PARAMETER = 29
    POLLS_FULL = 209
    POLL_EMPTY = 210


class NotRemoting(Exception):
    pass


class Reply(NamedTuple):
    status: int
    remark: str
    fields: dict[str, str]
    body: bytes

    def error(self) -> Error:
        text = f"RocketMQ said: {self.remark:.300} (code {self.status})"
        if self.status in (Status.NO_TOPIC, Status.NO_GROUP):
            return Missing(text)
        if self.status in (Status.DENIED, Status.ILLEGAL_MESSAGE, Status.BAD_PARAMETER):
            return Refused(text)
        return Unavailable(text)

    def ok(self) -> "Reply":
        if self.status != Status.OK:
            raise self.error()
        return self

    def json(self) -> Any:
        # Broker IDs come as bare keys, which JSON does not allow.
        return json.loads(re.sub(rb'([{,])(\d+):"', rb'\1"\2":"', self.ok().body))


@dataclass(slots=True)
class Request:
    reply: Reply | None = None


def split_replies(buffer: bytearray) -> list[tuple[int, Reply]]:
    """Take the whole frames off the front of `buffer`. Each reply comes with its request's number."""
    replies = []
    start = 0
    while len(buffer) - start >= _PREFIX.size:
        size, header_size = _PREFIX.unpack_from(buffer, start)
        # The header's top byte is 0 for JSON, the only form that we ask in.
        if not 0 < header_size <= min(_LARGEST_HEADER, size - 4) or size > _LARGEST_FRAME:
            raise NotRemoting
        body_start, end = start + _PREFIX.size + header_size, start + 4 + size
        if end > len(buffer):
            break
        try:
            header = json.loads(buffer[start + _PREFIX.size : body_start].decode())
            if header["flag"] & _IS_REPLY:
                fields = dict(header.get("extFields") or {})
                reply = Reply(
                    int(header["code"]), str(header.get("remark", "")), fields, bytes(buffer[body_start:end])
                )
                replies.append((int(header["opaque"]), reply))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise NotRemoting from None
        start = end
    del buffer[:start]
    return replies


class Channel:
    def __init__(
        self, network: Network, endpoint: Endpoint, host: str, port: int, timeout: float = 5
    ) -> None:
        self._network = network
        self._endpoint = endpoint
        self._numbers = itertools.count()
        self._pending: dict[int, Request] = {}
        self.stream = network.connect(host, port, timeout)
        #: As the name server lists it.
        self.address = self.stream.peer
        #: Called now and then while a wait is quiet. It may raise to end the wait.
        self.when_quiet: Callable[[Channel], None] | None = None
        self._connected_at = self.stream.heard_at
        self._pinged_at = 0.0

    def request(self, code: Code, fields: Fields | None = None, body: bytes = b"") -> Request:
        texts = {name: str(value) for name, value in (fields or {}).items()}
        if self._endpoint.username:
            texts["AccessKey"] = self._endpoint.username
            signed = "".join(value for _, value in sorted(texts.items())).encode() + body
            digest = hmac.digest((self._endpoint.password or "").encode(), signed, "sha1")
            texts["Signature"] = base64.b64encode(digest).decode()
        number = next(self._numbers) & 0x7FFFFFFF
        header: dict[str, Any] = {
            "code": int(code),
            "language": "PYTHON",
            "version": _VERSION,
            "opaque": number,
        }
        data = _to_json(header | {"flag": 0, "extFields": texts}).encode()
        request = self._pending[number] = Request()
        self.stream.write(b"".join((_PREFIX.pack(4 + len(data) + len(body), len(data)), data, body)))
        return request

    def ping(self) -> Request:
        """Signing off a client that never signed on does nothing, and needs a login but no permission."""
        return self.request(Code.UNREGISTER, {"clientID": "unimq", "producerGroup": "unimq"})

    @property
    def answered_at(self) -> float:
        """0 until the server has shown a sign of life. The system accepts connections for a frozen one."""
        return self.stream.heard_at if self.stream.heard_at > self._connected_at else 0

    def unanswered_for(self) -> float:
        """How long a ping has been out. It sends one if none is, as a slow request proves nothing."""
        now = steady_time()
        self.stream.move(selectors.EVENT_READ)
        if self.stream.heard_at < self._pinged_at:
            return now - self._pinged_at
        self._pinged_at = steady_time()
        self.ping()
        return 0

    def read(self) -> None:
        """Hand the replies that have arrived to their requests."""
        if not self.stream.incoming:
            return
        try:
            replies = split_replies(self.stream.incoming)
        except NotRemoting:
            error = Unavailable(
                f"{self.stream.peer} did not answer as RocketMQ does. Check the port, and TLS"
            )
            self.stream.close(error)
            raise error from None
        for number, reply in replies:
            if request := self._pending.pop(number, None):
                request.reply = reply

    def wait(self, request: Request) -> Reply:
        self.wait_until(lambda: request.reply)
        assert request.reply
        return request.reply

    def wait_until(self, done: Callable[[], object]) -> None:
        began = steady_time()

        def is_done() -> object:
            if result := done():
                return result
            if self.when_quiet and steady_time() - max(began, self.stream.heard_at) > QUIET:
                self.when_quiet(self)
                self.read()
                return done()
            return False

        self._network.wait(self.stream, self.read, is_done)

    def call(self, code: Code, fields: Fields | None = None, body: bytes = b"") -> Reply:
        return self.wait(self.request(code, fields, body))
