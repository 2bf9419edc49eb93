"""Addresses as they are pasted from a shell, a settings file or another client's manual."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_SPACE = r"[\s\ufeff\u200b]*"
_ASSIGNMENT = r"(?:(?:export +|set +)?UNIMQ_\w+(?: *= *|: +))?"
_WRAPPED = re.compile(rf"{_SPACE}{_ASSIGNMENT}(.*?){_SPACE}", re.DOTALL)
_QUOTES = ('""', "''", "``", "<>", "“”", "‘’")
_VARIABLE = re.compile(r"\$\{?\w+\}?|%\w+%|\{\{.*\}\}")
_LIST = re.compile(r"(?:\w+:(?://)?)?\((.*)\)(?:\?[^@]*)?|failover:(?://)?(.*)", re.DOTALL)
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[A-Za-z][\w+.-]*)://(?P<login>[^/?#@]*@)?)?"
    r"(?P<host>[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?(?(scheme)(?:[/?][^@]*)?)"
)


class Scheme(NamedTuple):
    plugin: str
    #: 0 if there is no server.
    port: int
    tls: bool


def bare_url(text: str) -> str:
    """Without space, quotes or `UNIMQ_URL=` around it. Docker's --env-file, for one, keeps quotes."""
    while True:
        match = _WRAPPED.fullmatch(text)
        assert match
        text = match[1]
        if len(text) < 2 or text[0] + text[-1] not in _QUOTES:
            return text
        text = text[1:-1]


def advice(text: str, schemes: Mapping[str, Scheme]) -> str:
    """What to write in place of text that is no URL of ours, or "" if that cannot be told."""
    if not text:
        return "it is empty"
    if _VARIABLE.fullmatch(text):
        return "it is the name of a variable, which nothing has replaced by its value"
    if text[0] in "".join(_QUOTES) or (text[-1] in "\"'" and "@" not in text):
        return "remove the stray quote or bracket"
    if re.match(r"[\w .-]+(?:[= ]|: )[\"']?[\w+]+://", text):
        return "remove what stands before the scheme"
    listed = _LIST.fullmatch(text)
    items = re.split(r"[,;\s]+", (listed[1] or listed[2] or "" if listed else text).strip(",; "))
    found = [match for item in items if (match := _ADDRESS.fullmatch(item))]
    # A lone word may be a password, and so may a piece of something that was not understood.
    if len(found) < len(items) or not (found[0]["scheme"] or all(each["port"] for each in found)):
        return ""
    hosts = _hosts_to_show(found, has_login="@" in text)
    scheme, login = (found[0]["scheme"] or "").lower(), "user:password@" if "@" in text else ""
    if scheme in schemes:
        # Digits after a colon can be a password whose host was left out.
        listing = ",".join(host + (":PORT" if found[0]["port"] else "") for host in hosts)
        return f"name the scheme once, with commas between the hosts: {scheme}://{login}{listing}"
    urls = " or ".join(
        f"{name}://{login}{','.join(f'{host}:{each.port}' for host in hosts)} for {each.plugin}"
        for name, each in _likely(schemes, scheme, found[0]["port"]).items()
    )
    return urls and f"write the scheme of the server's protocol, and that protocol's port: {urls}"


def _hosts_to_show(found: list[re.Match[str]], *, has_login: bool) -> list[str]:
    """A password can hold the characters that separate hosts, so whatever may be part of one is numbered."""
    hosts: list[str] = []
    # Only what follows the last @ is surely no password.
    in_doubt, after_options = has_login and len(found) > 1, False
    for each in found:
        # In `user:1234,word` the host was left out.
        in_doubt |= bool(found[0]["port"]) and not (each["scheme"] or each["port"])
        if each["scheme"] or not after_options:
            hosts.append(f"host{len(hosts) + 1}" if in_doubt or after_options else each["host"])
        after_options |= "?" in each[0] or "=" in each[0]
    return hosts


def _likely(schemes: Mapping[str, Scheme], given: str, port: str | None) -> dict[str, Scheme]:
    tls = bool(re.search("ssl|tls|https", given))
    servers = {name: each for name, each in sorted(schemes.items()) if each.port}
    alike = {name: each for name, each in servers.items() if each.tls == tls}
    for choices in (alike, {} if tls else servers):
        if by_port := {name: each for name, each in choices.items() if str(each.port) == port}:
            return by_port
    return alike
