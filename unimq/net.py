"""Sockets for adapters that speak to their broker themselves: buffered, bounded in time, threadless."""

import selectors
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from unimq._model.errors import ConfigError, Error, Unavailable
from unimq._model.url import Endpoint
from unimq.port import Deadline, steady_time

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
#: From 128 KiB on, malloc maps fresh memory for each read, which costs five times what a small read does.
_CHUNK = 120 * 1024
_QUICKACK = getattr(socket, "TCP_QUICKACK", None)
_TRUST_IT = "Add the URL option cafile=FILE, where FILE holds the server's CA or its own certificate"
_NAME_IT = (
    "Add the URL option servername=NAME with the name that the certificate holds. "
    "If it holds none, give its CA as cafile and add check_hostname=false"
)
_RENEW_IT = "Check this machine's clock, and renew the certificate"
#: By OpenSSL's code: not yet valid, expired, for another name, and for another address.
_REMEDIES = {9: _RENEW_IT, 10: _RENEW_IT, 62: _NAME_IT, 64: _NAME_IT}


def classify(peer: object, error: BaseException) -> Error:
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = _REMEDIES.get(error.verify_code, _TRUST_IT)
        return ConfigError(
            f"the TLS certificate of {peer} was refused: {error.verify_message.rstrip('.')}. {remedy}"
        )
    if isinstance(error, ssl.SSLError):
        return Unavailable(f"TLS with {peer} failed: {error}. Check the port and the client certificate")
    return Unavailable(f"the connection to {peer} failed: {error}")


class Stream:
    """One socket. A failure is kept, and raised to whoever waits on this stream."""

    def __init__(
        self, sock: socket.socket, peer: str, selector: selectors.BaseSelector, quick_acks: bool
    ) -> None:
        self.peer = peer
        self.incoming = bytearray()
        self.heard_at = self.spoke_at = steady_time()
        self.failure: Error | None = None
        self._socket = sock
        self._selector = selector
        self._quick_acks = quick_acks
        self._outgoing = bytearray()
        self._watching_writes = False
        selector.register(sock, selectors.EVENT_READ, self)

    def write(self, data: bytes) -> None:
        self._outgoing += data
        self.spoke_at = steady_time()
        self.move(selectors.EVENT_WRITE)

    def move(self, events: int) -> None:
        if self.failure:
            return
        try:
            if events & selectors.EVENT_READ:
                self._read()
            while self._outgoing:
                del self._outgoing[: self._socket.send(self._outgoing)]
                if self._watching_writes:
                    # A full buffer drains only because the peer reads it.
                    self.heard_at = steady_time()
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.close(classify(self.peer, error))
            return
        if self._watching_writes != bool(self._outgoing):
            self._watching_writes = bool(self._outgoing)
            writes = selectors.EVENT_WRITE if self._outgoing else 0
            self._selector.modify(self._socket, selectors.EVENT_READ | writes, self)

    def _read(self) -> None:
        try:
            data = self._socket.recv(_CHUNK)
        except _WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError("the other end closed it")
        self.incoming += data
        self.heard_at = steady_time()
        if self._quick_acks and _QUICKACK:
            # A broker that leaves Nagle's algorithm on would stall 40 ms for our delayed ACK.
            self._socket.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)

    def close(self, failure: Error | None = None) -> None:
        if not self.failure:
            self.failure = failure or Unavailable(f"the connection to {self.peer} is closed")
            self._selector.unregister(self._socket)
            self._socket.close()


class Network:
    """The streams of one connection, moved by whichever thread waits on them."""

    def __init__(self, endpoint: Endpoint, deadline: Deadline, *, quick_acks: bool = True) -> None:
        self._quick_acks = quick_acks
        self._endpoint = endpoint
        self._deadline = deadline
        self._selector = selectors.DefaultSelector()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._woken = False

    def connect(self, host: str, port: int, timeout: float = 5) -> Stream:
        peer = f"{host}:{port}"
        try:
            sock = socket.create_connection((host, port), min(timeout, self._deadline.left) or 0.01)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._endpoint.tls:
                sock = self._endpoint.tls.wrap_socket(sock, server_hostname=host)
        except OSError as error:
            raise classify(peer, error) from None
        sock.setblocking(False)
        return Stream(sock, peer, self._selector, self._quick_acks)

    def idle(self, timeout: float) -> None:
        """Wait for traffic or `wake`."""
        self._move(0 if self._woken else timeout)
        self._woken = False

    def wait(self, stream: Stream, parse: Callable[[], None], done: Callable[[], object]) -> None:
        """Wait for an answer. A peer that stays silent is given up before the deadline."""
        began = steady_time()
        parse()
        while not done():
            self.check(stream, began)
            self._move(self._deadline.slice(f"no answer from {stream.peer} in time"))
            parse()

    def check(self, stream: Stream, since: float = 0) -> None:
        patience = self._endpoint.patience
        if steady_time() - max(stream.heard_at, since) > patience:
            # This thread may have been the slow one, so look once more.
            stream.move(selectors.EVENT_READ)
            if steady_time() - stream.heard_at > patience:
                stream.close(Unavailable(f"{stream.peer} has been silent for {patience:g} s"))
        if stream.failure:
            raise stream.failure

    def _move(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if key.data:
                key.data.move(events)
            else:
                self._bell.recv(4096)
                self._woken = True

    def wake(self) -> None:
        with suppress(OSError):
            self._bell_push.send(b"!")

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):
            if key.data:
                key.data.close()
        self._selector.close()
        self._bell.close()
        self._bell_push.close()
