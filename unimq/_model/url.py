"""Broker and Redis URLs. No error here quotes a part that could be a password."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from ipaddress import IPv6Address
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, parse_qsl, unquote, unquote_to_bytes

from unimq._model import pasted
from unimq._model import tls as tls_options
from unimq._model.clock import Clock
from unimq._model.errors import ConfigError

if TYPE_CHECKING:
    import ssl

_PREFIX = re.compile(r"[A-Za-z0-9_.-]{0,16}")
_SHAPE = "scheme://host:port, or scheme://user:password@host1:port,host2:port"
_ENCODE = ", with any of / ? # @ [ ] % in the password percent-encoded"
# Not urlsplit: it drops tabs and newlines from a password, and some versions refuse a list of IPv6 hosts.
# An @ after the hosts means that a / or ? cut a password short, and the rest of it must not be quoted.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)([^?#@]*)(?:\?([^#@]*))?")
_HOST = re.compile(r"(?:([\w.-]+)|\[([\w:.%-]+)\])(?::([0-9]{1,5}))?")
_ANOTHER_URL = re.compile(r"[(,; ][\w+]+://")
_CONTROL = re.compile(r"[\0-\x1f\x7f]")


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One host of a URL, with the URL's settings."""

    scheme: str
    host: str
    port: int
    #: Every host of the URL with its port, this one too. Together they are one broker.
    hosts: tuple[tuple[str, int], ...]
    username: str | None
    password: str | None = field(repr=False)
    path: str
    #: The core has already put it before every queue's and topic's name.
    prefix: str
    tls: "ssl.SSLContext | None"
    #: Makes another like `tls`, from the files as they are by then.
    renew_tls: "Callable[[], ssl.SSLContext]" = field(repr=False)
    #: `heartbeat` or `lease` in seconds, and those of the plug-in's own options that the URL gives.
    options: Mapping[str, Any] = field(repr=False)
    #: The three file options as given, for a library that cannot take `tls`.
    tls_files: Mapping[str, str]
    #: What an adapter wants to remember from one connection of a client to the next.
    memory: dict[Any, Any] = field(repr=False)
    #: The client's time. Only a broker inside this process can follow a simulated one.
    clock: Clock = field(repr=False)

    @property
    def heartbeat(self) -> float:
        seconds: float = self.options["heartbeat"]
        return seconds

    @property
    def patience(self) -> float:
        """How long a silent peer is waited for."""
        return 2 * self.heartbeat

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + (f":{self.port}" if self.port else "")


def split(url: object, schemes: Mapping[str, pasted.Scheme]) -> SplitResult:
    if not isinstance(url, str):
        raise ConfigError(f"a URL must be text, not {type(url).__name__}")
    url, known = pasted.bare_url(url), sorted(schemes)
    if not (match := _URL.fullmatch(url)) or _ANOTHER_URL.search(match[2] + match[3]):
        advice = pasted.advice(url, schemes)
        shape = f"write {_SHAPE}{_ENCODE if '@' in url else ''}. Known schemes: {', '.join(known)}"
        raise ConfigError(f"malformed URL: {advice or shape}")
    if _CONTROL.search(url) or not _is_utf8(url):
        raise ConfigError("malformed URL: it holds a control character, or bytes that are not UTF-8")
    parts = SplitResult(match[1].lower(), match[2], match[3], match[4] or "", "")
    if parts.scheme not in known:
        advice = pasted.advice(url, schemes)
        advice = advice and f". If one of those is meant, {advice}"
        raise ConfigError(f"unknown URL scheme {parts.scheme!r}. Known: {', '.join(known)}{advice}")
    return parts


def _is_utf8(url: str) -> bool:
    try:
        unquote_to_bytes(url).decode()
    except UnicodeError:
        return False
    return True


def endpoints(
    parts: SplitResult,
    *,
    port: int,
    tls: bool,
    takes_path: bool,
    durations: Mapping[str, float],
    own_options: Mapping[str, Callable[[str], Any]],
    takes_prefix: bool,
    clock: Clock,
) -> list[Endpoint]:
    # Some brokers' own clients put a semicolon between hosts, or after each.
    listed = re.split("[,;]", parts.netloc.rpartition("@")[2].removesuffix(";"))
    hosts = [_host(text, port) for text in listed]
    common = [*durations, *(["prefix"] if takes_prefix else ()), *(tls_options.OPTIONS if tls else ())]
    aliases = tls_options.ALIASES if tls else {}
    given = _options(parts.query, [*common, *own_options], aliases)
    secured = {name: given.pop(name) for name in (*tls_options.OPTIONS, *aliases) if tls and name in given}
    if not _PREFIX.fullmatch(given.get("prefix", "")):
        raise ConfigError("the URL option prefix must be at most 16 of the characters A-Z a-z 0-9 _ - .")
    if parts.path.strip("/") and not takes_path:
        raise ConfigError(f"a {parts.scheme}:// URL takes no path")
    options = {name: _seconds(name, given.get(name, default)) for name, default in durations.items()}
    options |= {name: _own(name, text, own_options) for name, text in given.items() if name not in common}
    make_context = partial(tls_options.context, secured)
    context = make_context() if tls else None
    memory: dict[Any, Any] = {}
    return [
        Endpoint(
            scheme=parts.scheme,
            host=host,
            port=port,
            hosts=tuple(hosts),
            username=None if parts.username is None else unquote(parts.username),
            password=None if parts.password is None else unquote(parts.password),
            path=unquote(parts.path[1:]),
            prefix=given.get("prefix", ""),
            tls=context,
            renew_tls=make_context,
            options=options,
            tls_files={name: secured[name] for name in tls_options.FILES if name in secured},
            memory=memory,
            clock=clock,
        )
        for host, port in hosts
    ]


def _host(text: str, default_port: int) -> tuple[str, int]:
    if match := _HOST.fullmatch(text.strip()):
        name, address, port = match.groups()
        # Python's own errors quote the text, which may be a misplaced password.
        with suppress(ValueError):
            host = str(IPv6Address(address)) if address else name.lower()
            host.encode("idna")
            if port is None or 0 < int(port) < 65536:
                return host, int(port or default_port)
    if text.endswith(("'", '"')):
        raise ConfigError("malformed URL: remove the stray quote after it")
    raise ConfigError(
        f"malformed URL: a host or port is missing or wrong. Write {_SHAPE}, and an IPv6 address in [ ]"
    )


def _options(query: str, known: Collection[str], aliases: Mapping[str, str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for spelt, value in parse_qsl(query, keep_blank_values=True):
        name = aliases.get(spelt, spelt)
        if spelt not in aliases and not any(fnmatchcase(name, pattern) for pattern in known):
            if any(earlier.endswith("password") for earlier in given):
                raise ConfigError(
                    "unknown URL option after a password, in which any of & + # @ % must be percent-encoded. "
                    f"Known: {', '.join(known)}"
                )
            is_for_tls = name in ("ssl", "tls", *tls_options.OPTIONS, *tls_options.ALIASES)
            hint = " (it needs the TLS scheme)" if is_for_tls and not aliases else ""
            raise ConfigError(f"unknown URL option {name!r}{hint}. Known: {', '.join(known)}")
        if name in given:
            raise ConfigError(f"the URL option {name} is given twice")
        # An empty cafile, as an unset variable leaves it, would quietly trust the system's CAs instead.
        if not value:
            raise ConfigError(f"the URL option {name} is empty")
        given[name] = value
    return given


def _own(name: str, text: str, parsers: Mapping[str, Callable[[str], Any]]) -> Any:
    parse = parsers.get(name) or next(parsers[pattern] for pattern in parsers if fnmatchcase(name, pattern))
    # Python's own errors quote the text, which may be a secret.
    with suppress(ValueError):
        return parse(text)
    raise ConfigError(f"the URL option {name} has a value that it does not take")


def _seconds(name: str, value: str | float) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 1 <= number <= 3600:
        raise ConfigError(f"the URL option {name} must be from 1 to 3600 seconds")
    return number
