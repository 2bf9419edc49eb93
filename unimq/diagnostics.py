"""Telling an operator what is wrong: what `unimq doctor` reports, and text with no password in it.

An adapter adds its own with `checks(connection)`, in a module `doctor` beside its connection's module.
"""

import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from unimq.record import now_ms

#: A password follows a user name and a colon. A URL may be mistyped, so any colon inside a word will do.
_BEFORE_A_PASSWORD = re.compile(r"://[^\s:/]*:|:(?!\s)")
_IN_AN_OPTION = re.compile(r"(?<=_password=)[^\s]+")
_TOLERATED_SKEW = 1.0


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed", "not checked"]
    detail: str
    remedy: str = ""


def setting(name: str, value: object, fine: bool, risk: str, remedy: str) -> Finding:
    if fine:
        return Finding(name, "ok", str(value))
    return Finding(name, "warning", f"{value}: {risk}", remedy)


def unseen(name: str, risk: str, remedy: str) -> Finding:
    return Finding(name, "not checked", f"this client cannot see it. {risk}", remedy)


def node_loss(
    survives: bool | None, why: str, remedy: str = "", *, what: str = "a confirmed message"
) -> Finding:
    """Whether `what` would survive the loss of a node. None: a client cannot tell."""
    check = "loss of a node"
    if survives is None:
        return unseen(check, why, remedy)
    if survives:
        return Finding(check, "ok", f"{what} survives it: {why}")
    return Finding(check, "warning", f"{what} may not survive it: {why}", remedy)


def clock_skew(server: str, read_clock: Callable[[], float], resolution: float = 0.001) -> Finding:
    """`read_clock` asks a server for its time, in seconds since 1970, rounded down to `resolution`."""
    asked = now_ms() / 1000
    theirs = read_clock()
    answered = now_ms() / 1000
    # The server read its clock at some moment between the two, so only what lies outside them is skew.
    ahead = max(theirs - answered, 0) + min(theirs + resolution - asked, 0)
    check = f"clock of {server}"
    if abs(ahead) < _TOLERATED_SKEW:
        return Finding(check, "ok", f"within {_TOLERATED_SKEW:g} s of this machine's")
    return Finding(
        check,
        "warning",
        f"{abs(ahead):.1f} s {'ahead of' if ahead > 0 else 'behind'} this machine's. "
        "Delays and times to live are off by as much between machines whose clocks differ",
        "Run NTP on every machine that has a server or a client",
    )


def mask_passwords(text: str, urls: Iterable[str] | None = None) -> str:
    """Hide whatever could be a URL's password. In a long text, give the `urls` to hide only theirs."""
    if urls is None:
        text = _IN_AN_OPTION.sub("***", text)
        start, password, end = _cut_at_password(text)
        return f"{start}***{end}" if password else text
    for url in urls:
        if option := _IN_AN_OPTION.search(url):
            secret = option[0].partition("&")[0]
            text = _IN_AN_OPTION.sub("***", text)
            for size in range(len(secret), 0, -1):
                text = re.sub(rf"\.\.\.{re.escape(secret[-size:])}(?![\w%])", "...", text)
        _, password, _ = _cut_at_password(url)
        if password:
            text = text.replace(f":{password}@", ":***@")
        # Cutting the middle out of a long value, as pytest does, can leave either end of a password.
        for size in range(len(password), 0, -1):
            text = text.replace(f":{password[:size]}...", ":...").replace(f"...{password[-size:]}@", "...@")
    return text


def _cut_at_password(text: str) -> tuple[str, str, str]:
    """A password that is not percent-encoded can hold anything, so it runs to the last @."""
    head, at, tail = text.rpartition("@")
    start = match.end() if (match := _BEFORE_A_PASSWORD.search(head)) else len(head)
    return head[:start], head[start:], at + tail
