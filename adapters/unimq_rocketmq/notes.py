"""A source's note lives on one master, its home. Every other master knows which one that is.

So a client can tell a home that is away from a source with no note, and needs no other master.
The others also keep a copy. While the home is away, the note can be read there, and cannot change.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress

from unimq.port import Address, Missing, Refused, Unavailable
from unimq_rocketmq import names
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.note_log import Entry, NoteLog


def read(cluster: Cluster, address: Address) -> str:
    home, logs = _find(cluster, address)
    if home in logs:
        return _remember(cluster, address, logs[home].newest).text
    if not home:
        return ""
    copies = [_original(log.newest) for log in logs.values() if log.newest.home == home and log.newest.text]
    if not copies:
        raise _away(address, home)
    # A master that has just come back has an old copy until the next update.
    seen = cluster.endpoint.memory.get(("note", address.identity), Entry())
    return max([*copies, seen] if seen.home == home else copies).text


def update(cluster: Cluster, address: Address, change: Callable[[str], str]) -> None:
    while True:
        home, logs = _find(cluster, address)
        if (home := home or _choose(cluster, address, logs)) not in logs:
            raise _away(address, home)
        before = logs[home].newest
        text = change(before.text)
        if _point_to(home, logs) and logs[home].append(home, text):
            _remember(cluster, address, Entry(before.version + 1, home=home, text=text))
            _copy(cluster, address, home)
            return
        cluster.deadline.slice(f"other clients keep changing the note of {address}")


def _remember(cluster: Cluster, address: Address, entry: Entry) -> Entry:
    cluster.endpoint.memory["note", address.identity] = entry
    return entry


def _copy(cluster: Cluster, address: Address, home: str) -> None:
    masters = cluster.masters(fresh=False)
    for master in masters.keys() - {home} if home in masters else ():
        with suppress(Refused, Unavailable):
            while cluster.deadline.left:
                # The home is read second, so that no copy replaces a newer one.
                log = NoteLog(cluster, master, masters[master], address)
                entry = NoteLog(cluster, home, masters[home], address).newest
                if log.newest.text == (copy := f"{entry.version}\n{entry.text}") or log.append(home, copy):
                    break


def _original(copy: Entry) -> Entry:
    version, _, text = copy.text.partition("\n")
    return Entry(int(version), home=copy.home, text=text)


def _away(address: Address, home: str) -> Unavailable:
    return Unavailable(
        f"the note of {address} needs the master {home!r}, which does not answer. "
        f"If it is gone for good, delete the topic {names.note_topic(address)!r}"
    )


def _find(cluster: Cluster, address: Address) -> tuple[str, dict[str, NoteLog]]:
    """The home, or "" if there is no note, and the logs that were read. The home's is not, if it is away."""
    masters, key = cluster.masters(fresh=False), ("home", address.identity)
    home, told = cluster.endpoint.memory.get(key, ("", set()))
    if home in masters and masters.keys() <= told:
        with suppress(Unavailable):
            log = NoteLog(cluster, home, masters[home], address)
            if log.newest.home == home:
                return home, {home: log}

    logs = cluster.on_each(sorted(masters), lambda master: NoteLog(cluster, master, masters[master], address))
    homes = {log.newest.home for log in logs.values()} - {""}
    if away := homes - logs.keys():
        return min(away), logs
    # There are two only if two first writers had no master in common. The one that is used more stays.
    home = max(homes, key=lambda it: (logs[it].newest.home == it, logs[it].newest.version, it), default="")
    untold = {master for master, log in logs.items() if log.newest.home != home}
    cluster.endpoint.memory[key] = home, masters.keys() - untold
    return home, logs


def _choose(cluster: Cluster, address: Address, logs: dict[str, NoteLog]) -> str:
    """Sources are spread over their masters, so that losing one stops few of them."""
    masters = []
    with suppress(Missing):
        route = cluster.route(names.target(address.dead_letters))
        masters = [share.master for share in route if share.master in logs and share.write_queues]
    masters = masters or list(logs)
    return masters[zlib.crc32(address.path.encode()) % len(masters)]


def _point_to(home: str, logs: dict[str, NoteLog]) -> bool:
    """False if another writer came in between."""
    for master, log in logs.items():
        if master != home and log.newest.home != home:
            # One that takes no writes for now learns of the home with a later copy.
            with suppress(Refused, Unavailable):
                if not log.append(home, ""):
                    return False
    return True
