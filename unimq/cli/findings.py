"""What `unimq doctor` reports.

An adapter adds its own with `checks(connection)`, in a module `doctor` beside its connection's module.
"""

from typing import Literal, NamedTuple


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
