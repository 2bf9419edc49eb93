"""Reaching a Redis server, and classifying its errors."""

import socket
import ssl
import sys
import threading
from collections.abc import Callable
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from unimq import net
from unimq._model.patching import check_patching
from unimq.port import ConfigError, Endpoint, Refused, Unavailable


def _exchange(connection: Any, command: tuple[Any, ...], may_repeat: bool = True) -> Any:
    try:
        connection.send_packed_command([hiredis.pack_command(command)], check_health=False)
        return connection.read_response()
    except BaseException as error:
        # After Ctrl-C between the two, the next caller would be given this command's answer.
        connection.disconnect()
        if not (may_repeat and isinstance(error, redis.ConnectionError)):
            raise
    # Redis or a proxy may have dropped it while it was idle. Every command here is safe to repeat.
    return _exchange(connection, command, may_repeat=False)


class _TlsConnection(redis.Connection):
    """redis-py's own takes no context, and so would verify by other rules than a broker's connection."""

    def __init__(self, make_context: Callable[[], ssl.SSLContext], **settings: Any) -> None:
        super().__init__(**settings)  # type: ignore[no-untyped-call]
        self._make_context = make_context

    def _connect(self) -> socket.socket:
        context = self._make_context()
        # Wrapping takes the socket over, so this closes it only after a failure.
        with super()._connect() as plain:  # type: ignore[no-untyped-call]
            return context.wrap_socket(plain, server_hostname=self.host)


class RedisClient:
    """Many threads call it at once."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        if endpoint.path and not endpoint.path.isdecimal():
            raise ConfigError("the path of a Redis URL must be a database number")
        check_patching("socket")
        settings: dict[str, Any] = {
            "host": endpoint.host,
            "port": endpoint.port,
            "db": int(endpoint.path or 0),
            "username": endpoint.username or None,
            "password": endpoint.password,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        if endpoint.tls:
            settings["make_context"] = endpoint.renew_tls
        self._name = f"Redis at {endpoint}"
        kind = _TlsConnection if endpoint.tls else redis.Connection
        # Each handler thread may need one at the same moment.
        self._pool: Any = redis.ConnectionPool(kind, sys.maxsize, **settings)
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

    def call(self, *command: object) -> Any:
        try:
            if self._keeping.acquire(False):
                try:
                    self._kept = self._kept or self._pool.get_connection()
                    return _exchange(self._kept, command)
                finally:
                    self._keeping.release()
            connection = self._pool.get_connection()
            try:
                return _exchange(connection, command)
            finally:
                self._pool.release(connection)
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise Refused(f"{self._name} refused the user name or password: {error}") from None
        except redis.ResponseError as error:
            raise Refused(f"{self._name} said no: {error}") from None
        except (redis.RedisError, OSError, ValueError) as error:
            if isinstance(error.__context__, ssl.SSLError):
                raise net.classify(self._name, error.__context__) from None
            raise Unavailable(f"no answer from {self._name}: {error}") from None
