"""A STOMP 1.2 session: stomp.py writes the frames, over a socket of ours.

stomp.py's own transport cannot bound a blocked write in time, drops a message that follows two
heartbeats in one read, and logs passwords and bodies at DEBUG level.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from stomp.protocol import Protocol12
from stomp.utils import Frame, convert_frame

from unimq.net import Network, Stream
from unimq.port import ConfigError, Deadline, Endpoint, Error, Refused, Unavailable, steady_time
from unimq_activemq.frames import NotStomp, parse, split_frames
from unimq_activemq.names import NOWHERE

OnMessage = Callable[[dict[str, str], bytes], None]

_REFUSALS = re.compile("SecurityException|ResourceAllocationException|not authorized|or password is invalid")


class Session:
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self.network = Network(endpoint, deadline)
        self.server = "unknown"
        #: The broker's name for it, which starts the ID of each message that it sends.
        self.id = ""
        self._endpoint = endpoint
        self._protocol = Protocol12(self)
        self._stream: Stream
        self._unsent: list[bytes] = []
        self._ids = map(str, itertools.count())
        self._awaited: set[str] = set()
        self._error: Error | None = None
        self._listeners: dict[str, OnMessage] = {}

    # These two are what stomp.py asks of a transport.
    def set_listener(self, *_: object) -> None:
        pass

    def transmit(self, frame: Frame) -> None:
        self._unsent += convert_frame(frame)

    def open(self) -> None:
        endpoint = self._endpoint
        self._stream = self.network.connect(endpoint.host, endpoint.port)
        beats = f"{endpoint.patience * 1000:.0f},{endpoint.heartbeat * 500:.0f}"
        login = {"login": endpoint.username, "passcode": endpoint.password}
        # ActiveMQ reads escapes even here, where stomp.py writes none.
        escaped = {
            name: text and text.replace("\\", "\\\\").replace("\n", "\\n") for name, text in login.items()
        }
        self._protocol.send_frame(
            "CONNECT", {"accept-version": "1.2", "host": endpoint.host, "heart-beat": beats} | escaped
        )
        self._awaited.add("CONNECTED")
        try:
            self.confirm()
        except Refused:
            raise Refused(f"{endpoint} refused the user name or password") from None
        if "artemis" in self.server.lower():
            raise ConfigError(
                f"{endpoint} is ActiveMQ Artemis ({self.server.split()[0]}), which would confirm unimq's "
                "messages and drop them. Only ActiveMQ Classic is supported"
            )

    @property
    def broker(self) -> str:
        """The same for all sessions with one broker process, by whichever address."""
        return self.id.rpartition(":")[0]

    @property
    def run(self) -> str:
        """The same for all of a user's sessions with one broker, until it restarts or fails over."""
        return f"{self._endpoint} {self._endpoint.username} {self.broker}"

    def ping(self) -> None:
        self.write("BEGIN", {"transaction": "ping"}, receipt=False)
        self.write("ABORT", {"transaction": "ping"})
        self.confirm()

    def disconnect(self) -> None:
        self.write("DISCONNECT", {})
        self.confirm()

    def write(
        self, command: str, headers: dict[str, Any], body: bytes = b"", *, receipt: bool = True
    ) -> None:
        """Queue a frame. It goes out with the next `flush` or `confirm`."""
        if receipt:
            self._awaited.add(headers.setdefault("receipt", next(self._ids)))
        self._protocol.send_frame(command, headers, body)

    def flush(self) -> None:
        if self._unsent:
            self._stream.write(b"".join(self._unsent))
            self._unsent.clear()

    def confirm(self) -> None:
        """Wait for every receipt, and raise the first error among them."""
        self.wait(lambda: not self._awaited)
        self._raise_error()

    def wait(self, done: Callable[[], object]) -> None:
        self.flush()
        self.network.wait(self._stream, self._read, done)

    def idle(self, timeout: float) -> None:
        beat = self._endpoint.heartbeat / 2
        if steady_time() - self._stream.spoke_at > beat:
            self._unsent.append(b"\n")
        self.flush()
        self.network.idle(min(timeout, beat))
        self._read()
        self._raise_error()
        self.network.check(self._stream)

    def subscribe(
        self, destination: str, on_message: OnMessage, options: dict[str, Any], *, receipt: bool = True
    ) -> str:
        self._listeners[id := next(self._ids)] = on_message
        self.write("SUBSCRIBE", {"destination": destination, "id": id} | options, receipt=receipt)
        return id

    def unsubscribe(self, id: str) -> None:
        del self._listeners[id]
        self.write("UNSUBSCRIBE", {"id": id})

    def browse(self, queue: str, visit: Callable[[dict[str, str], bytes], object], **options: str) -> None:
        """Show `visit` each message, until it returns something true."""
        ended: list[bool] = []

        def on_message(headers: dict[str, str], body: bytes) -> None:
            if not ended and (headers.get("browser") == "end" or visit(headers, body)):
                ended.append(True)

        # Asking for a receipt would hold the messages back for a moment, and skip those settled meanwhile.
        subscription = self.subscribe(queue, on_message, {"browser": "true"} | options, receipt=False)
        self.wait(lambda: ended)
        self.unsubscribe(subscription)
        self.confirm()

    def catch_up(self) -> None:
        """Read all that the broker has dispatched so far. A receipt can overtake that, unlike a browse."""
        # Naming a list of queues creates none.
        self.browse(f"/queue/{NOWHERE}.a,/queue/{NOWHERE}.b", lambda *_: None)

    def forget(self, acks: Iterable[str]) -> None:
        """After UNSUBSCRIBE an ACK settles nothing, but without one the connection keeps a copy for good."""
        for ack in acks:
            self.write("ACK", {"id": ack}, receipt=False)

    def _read(self) -> None:
        try:
            frames = split_frames(self._stream.incoming)
        except NotStomp:
            raise Unavailable(f"{self._endpoint} did not answer in STOMP. Check the port, and TLS") from None
        for command, headers, body in map(parse, frames):
            if command == "MESSAGE":
                if listener := self._listeners.get(headers.get("subscription", "")):
                    listener(headers, body)
            elif command == "ERROR":
                self._on_error(headers, body)
            else:
                if command == "CONNECTED":
                    self.server = headers.get("server", self.server)
                    self.id = headers.get("session", "")
                self._awaited.discard(headers.get("receipt-id", command))

    def _on_error(self, headers: dict[str, str], body: bytes) -> None:
        # The body is a Java stack trace, whose first line has the exception's class.
        first_line = body[:500].decode(errors="replace").partition("\n")[0]
        text = f"ActiveMQ said: {first_line or headers.get('message')}"
        error = Refused(text) if _REFUSALS.search(text) else Unavailable(text)
        if headers.get("receipt-id") not in self._awaited:
            self.abandon(error)
            raise error
        self._awaited.remove(headers["receipt-id"])
        self._error = self._error or error

    def abandon(self, cause: Error) -> None:
        """Hang up, which rolls back any transaction. The next call raises `Unavailable`."""
        self._stream.close(Unavailable(str(cause)))
        self._stream.incoming.clear()

    def _raise_error(self) -> None:
        if error := self._error:
            self._error = None
            raise error
