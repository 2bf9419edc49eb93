"""Broker and Redis URLs. No error here quotes a part that could be a password."""

import math
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from unimq.errors import ConfigError

_TLS_OPTIONS = ("cafile", "certfile", "keyfile")
_SHAPE = "scheme://user:password@host:port, with any of / ? # @ [ ] in the password percent-encoded"


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One host of a URL, with the URL's settings."""

    scheme: str
    host: str
    port: int
    username: str | None
    password: str | None = field(repr=False)
    path: str
    tls: ssl.SSLContext | None
    #: The URL's own options, each in seconds.
    options: Mapping[str, float]
    #: The three file options as given, for a library that cannot take `tls`.
    tls_files: Mapping[str, str]
    #: What an adapter wants to remember from one connection of a client to the next.
    memory: dict[Any, Any] = field(repr=False)

    @property
    def heartbeat(self) -> float:
        return self.options["heartbeat"]

    @property
    def patience(self) -> float:
        """How long a silent peer is waited for."""
        return 2 * self.heartbeat

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + (f":{self.port}" if self.port else "")


def split(url: object, known_schemes: Collection[str]) -> SplitResult:
    if not isinstance(url, str):
        raise ConfigError(f"a URL must be text, not {type(url).__name__}")
    url = url.strip()
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not parts or not url.lower().startswith(f"{parts.scheme}://") or parts.fragment or "@" in parts.path:
        raise ConfigError(f"malformed URL: write {_SHAPE}")
    if parts.scheme not in known_schemes:
        raise ConfigError(f"unknown URL scheme {parts.scheme!r}. Known: {', '.join(sorted(known_schemes))}")
    return parts


def endpoints(
    parts: SplitResult, *, port: int, tls: bool, takes_path: bool, defaults: Mapping[str, float]
) -> list[Endpoint]:
    hosts = [_host(text, port) for text in parts.netloc.rpartition("@")[2].split(",")]
    given = dict(parse_qsl(parts.query, keep_blank_values=True))
    known = [*defaults, *(_TLS_OPTIONS if tls else ())]
    for name in given:
        if name not in known:
            if "@" in parts.query:
                raise ConfigError(f"malformed URL: write {_SHAPE}")
            hint = " (it needs the TLS scheme)" if name in _TLS_OPTIONS else ""
            raise ConfigError(f"unknown URL option {name!r}{hint}. Known: {', '.join(known)}")
    if parts.path.strip("/") and not takes_path:
        raise ConfigError(f"a {parts.scheme}:// URL takes no path")
    options = {name: _seconds(name, given.get(name, default)) for name, default in defaults.items()}
    files = {name: given[name] for name in _TLS_OPTIONS if name in given}
    context = _tls_context(files) if tls else None
    memory: dict[Any, Any] = {}
    return [
        Endpoint(
            scheme=parts.scheme,
            host=host,
            port=port,
            username=None if parts.username is None else unquote(parts.username),
            password=None if parts.password is None else unquote(parts.password),
            path=unquote(parts.path[1:]),
            tls=context,
            options=options,
            tls_files=files,
            memory=memory,
        )
        for host, port in hosts
    ]


def _host(text: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
    except ValueError:
        host = ""
    # Raised out here because Python's own error quotes the port, which may be a misplaced password.
    if not host:
        raise ConfigError(f"malformed URL: a host or port is missing or wrong. Write {_SHAPE}")
    return host, port or default_port


def _seconds(name: str, value: str | float) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 1 <= number <= 3600:
        raise ConfigError(f"the URL option {name} must be from 1 to 3600 seconds")
    return number


def _tls_context(files: Mapping[str, str]) -> ssl.SSLContext:
    if "keyfile" in files and "certfile" not in files:
        raise ConfigError("the URL option keyfile needs certfile too")
    try:
        context = ssl.create_default_context(cafile=files.get("cafile"))
        if "certfile" in files:
            # With no password given, OpenSSL would stop and ask for one on the terminal.
            context.load_cert_chain(files["certfile"], files.get("keyfile"), password="")
    except OSError as error:
        raise ConfigError(f"cannot load the TLS files {dict(files)}: {error}") from None
    return context
