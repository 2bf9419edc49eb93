"""Reaching one Redis server, and classifying its errors."""

import socket
import ssl
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from unimq import net
from unimq._model.errors import Error
from unimq._model.patching import check_patching
from unimq.port import Endpoint, Refused, Unavailable

Command = tuple[Any, ...]
FAULTS = (redis.RedisError, OSError, ValueError)


class Declined(Refused):
    """Redis has answered with an error. `answer` tells whether another node would take the command."""

    answer: redis.ResponseError


def _one(connection: Any, command: Command) -> Any:
    connection.send_packed_command([hiredis.pack_command(command)], check_health=False)
    return connection.read_response()


def _many(connection: Any, commands: Sequence[Command]) -> list[Any]:
    connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))], check_health=False)
    answers = []
    for _ in commands:
        try:
            answers.append(connection.read_response())
        except redis.ResponseError as error:
            answers.append(error)
    return answers


def _exchange(connection: Any, talk: Callable[[Any, Any], Any], what: Any, may_repeat: bool = True) -> Any:
    try:
        return talk(connection, what)
    except BaseException as error:
        # After Ctrl-C between sending and reading, the next caller would be given this command's answer.
        connection.disconnect()
        if not (may_repeat and isinstance(error, redis.ConnectionError)):
            raise
    # Redis or a proxy may have dropped it while it was idle. Every command here is safe to repeat.
    return _exchange(connection, talk, what, may_repeat=False)


def classify(name: str, error: BaseException) -> Error:
    # Redis quotes the arguments of a command that it does not know, which may be AUTH.
    text = str(error).partition(", with args beginning")[0]
    if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
        return Refused(f"{name} refused the user name or password: {text}")
    if isinstance(error, redis.ResponseError):
        declined = Declined(f"{name} said no: {text}")
        declined.answer = error
        return declined
    if isinstance(error.__context__, ssl.SSLError):
        return net.classify(name, error.__context__)
    return Unavailable(f"no answer from {name}: {text}")


def _tls_connection(endpoint: Endpoint) -> type[redis.Connection]:
    """redis-py's own takes no context, and so would verify by other rules than a broker's connection."""

    class TlsConnection(redis.Connection):
        def _connect(self) -> socket.socket:
            context = endpoint.renew_tls()
            # Wrapping takes the socket over, so this closes it only after a failure.
            with super()._connect() as plain:  # type: ignore[no-untyped-call]
                return context.wrap_socket(plain, server_hostname=self.host)

    return TlsConnection


def settings_for(endpoint: Endpoint, timeout: float) -> dict[str, Any]:
    check_patching("socket")
    return {
        "connection_class": _tls_connection(endpoint) if endpoint.tls else redis.Connection,
        "username": endpoint.username or None,
        "password": endpoint.password,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }


class RedisClient:
    """Many threads call it at once."""

    def __init__(self, endpoint: Endpoint, timeout: float, role: str = "Redis") -> None:
        self.endpoint = endpoint
        self.name = f"{role} at {endpoint}"
        place: dict[str, Any] = {"host": endpoint.host, "port": endpoint.port, "db": int(endpoint.path or 0)}
        self._pool: Any = redis.ConnectionPool(
            max_connections=sys.maxsize, **place, **settings_for(endpoint, timeout)
        )
        # Borrowing from the pool adds two thirds to a call's CPU time, and every message makes a call.
        # So one connection stays on loan, for whichever thread finds it free.
        self._kept: Any = None
        self._keeping = threading.Lock()

    def close(self) -> None:
        if self._keeping.acquire(blocking=False):
            if kept := self._kept:
                self._kept = None
                self._pool.release(kept)
            self._keeping.release()
        self._pool.disconnect(inuse_connections=False)

    def as_redis(self) -> redis.Redis:
        """redis-py's client, on the same connections."""
        return redis.Redis(connection_pool=self._pool)

    def call(self, *command: object) -> Any:
        return self._borrow(_one, command)

    def call_many(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip. The answer to a command that Redis declines is a `redis.ResponseError`."""
        answers: list[Any] = self._borrow(_many, commands)
        return answers

    def _borrow(self, talk: Callable[[Any, Any], Any], what: Any) -> Any:
        try:
            if self._keeping.acquire(False):
                try:
                    self._kept = self._kept or self._pool.get_connection()
                    return _exchange(self._kept, talk, what)
                finally:
                    self._keeping.release()
            connection = self._pool.get_connection()
            try:
                return _exchange(connection, talk, what)
            finally:
                self._pool.release(connection)
        except FAULTS as error:
            raise classify(self.name, error) from None
