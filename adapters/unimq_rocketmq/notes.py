"""A source's note lives on one master, its home. Every other master knows which one that is.

So a client can tell a home that is away from a source with no note, and needs no other master.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress

from unimq.port import Address, Missing, Refused, Unavailable
from unimq_rocketmq import names
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.note_log import NoteLog


def read(cluster: Cluster, address: Address) -> str:
    home, logs = _find(cluster, address)
    return logs[home].newest.text if home else ""


def update(cluster: Cluster, address: Address, change: Callable[[str], str]) -> None:
    while True:
        home, logs = _find(cluster, address)
        home = home or _choose(cluster, address, logs)
        text = change(logs[home].newest.text)
        if _point_to(home, logs) and logs[home].append(home, text):
            return
        cluster.deadline.slice(f"other clients keep changing the note of {address}")


def _find(cluster: Cluster, address: Address) -> tuple[str, dict[str, NoteLog]]:
    """The home, or "" if there is no note, and the logs that were read to find it."""
    masters, key = cluster.masters(fresh=False), ("home", address.identity)
    home, told = cluster.endpoint.memory.get(key, ("", set()))
    if home in masters and masters.keys() <= told:
        log = NoteLog(cluster, masters[home], address)
        if log.newest.home == home:
            return home, {home: log}

    logs: dict[str, NoteLog] = {}
    problems: dict[str, Unavailable] = {}
    for master, master_address in sorted(masters.items()):
        try:
            logs[master] = NoteLog(cluster, master_address, address)
        except Unavailable as error:
            problems[master] = error
    homes = {log.newest.home for log in logs.values()} - {""}
    if away := sorted(homes - logs.keys() if homes else problems):
        raise Unavailable(
            f"the note of {address} needs the master {away[0]!r}: {problems.get(away[0], 'it is down')}. "
            f"If it is gone for good, delete the topic {names.note_topic(address)!r}"
        )
    # There are two only if two first writers had no master in common. The one that is used more stays.
    home = max(homes, key=lambda it: (logs[it].newest.home == it, logs[it].newest.version, it), default="")
    told = {master for master, log in logs.items() if log.newest.home == home}
    cluster.endpoint.memory[key] = home, told | problems.keys()
    return home, logs


def _choose(cluster: Cluster, address: Address, logs: dict[str, NoteLog]) -> str:
    """Sources are spread over their masters, so that losing one stops few of them."""
    masters = []
    with suppress(Missing):
        route = cluster.route(names.target(address.dead_letters))
        masters = [share.master for share in route if share.master in logs]
    masters = masters or list(logs)
    return masters[zlib.crc32(address.path.encode()) % len(masters)]


def _point_to(home: str, logs: dict[str, NoteLog]) -> bool:
    """False if another writer came in between."""
    is_settled = logs[home].newest.home == home
    for master, log in logs.items():
        if master != home and log.newest.home != home:
            # A master that refuses was added after the source was declared, and has none of its messages.
            with suppress(Refused, Unavailable) if is_settled else suppress(Refused):
                if not log.append(home, ""):
                    return False
    return True
