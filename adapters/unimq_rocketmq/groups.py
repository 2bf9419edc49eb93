"""A source's consumer group on each master, and the offsets at which it starts.

A group with no offsets gets the oldest message, and one whose offsets are set too late skips messages.
Offsets are easily lost, so the start is also kept where each kind of loss leaves it:

- `kill -9` forgets new offsets, but not the group's settings.
- A replica gets offsets and settings up to 13 s late, but has the log at once.
- A master that was away has nothing, but the others know when the group was born.
"""

import json
from contextlib import suppress

from unimq.port import Address, ConfigError, Missing
from unimq.record import now_ms
from unimq_rocketmq import admin, names, skipped_timers
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.note_log import NoteLog
from unimq_rocketmq.remoting import Channel

#: The group's offset for this queue of its dead letters' topic is 1 if the source is ordered, or else 0.
_ORDERED = 999
#: Two first declarers date a group this little apart.
_SAME_BIRTH_MS = 2000


def ensure(cluster: Cluster, address: Address, shared: list[Share], own: list[Share]) -> None:
    """`shared` is the route of the topic that a group joins midway, and `own` those of its own topics."""
    masters = {share.master: share._replace(read_queues=0) for share in own}
    shares, born = sorted((masters | {share.master: share for share in shared}).values()), None
    if address.kind == "group" and len(shares) > 1:
        births = cluster.on_each(shares, lambda share: _birth(cluster, address, share))
        shares, born = list(births), min((it for it in births.values() if it is not None), default=None)
    first_born = born

    def ensure_on(share: Share) -> None:
        nonlocal first_born
        first_born = _ensure(cluster, address, share, born, first_born)

    cluster.on_each(shares, ensure_on)


def _birth(cluster: Cluster, address: Address, share: Share) -> int | None:
    """None if this master does not know the group, and 0 if it does not know since when."""
    channel, group = cluster.channel(share.address), names.consumer_group(address)
    settings, note = admin.read_group(channel, group)
    if note:
        return int(note.get("born", 0))
    if settings is None and admin.get_offset(channel, group, names.shared_topic(address), 0) is not None:
        return 0
    return None


def _ensure(
    cluster: Cluster, address: Address, share: Share, born: int | None, first_born: int | None
) -> int | None:
    """`born` is set if the group was there before this call. Returns the date for the next master."""
    channel, queues = cluster.channel(share.address), share.read_queues
    group, topic = names.consumer_group(address), names.shared_topic(address)
    settings, note = admin.read_group(channel, group)
    dead = names.target(address.dead_letters)
    # Only an administrator can read the settings, so others go by the copy that it leaves in an offset.
    copy = admin.get_offset(channel, group, dead, _ORDERED)
    ordered = note["ordered"] if note else copy if settings is None else None
    if ordered is not None and ordered != address.ordered:
        raise ConfigError(f"{address} exists with ordered={bool(ordered)}. Use that, or delete it first")
    if settings is not None and names.note_group(address) != group:
        admin.create_group(channel, names.note_group(address))
    if note:
        starts = note["starts"]
    else:
        if first_born is None and settings is not None and address.kind == "group":
            first_born = _now(channel)
        starts = _first_starts(cluster, address, share, born)
    # Read after the maximum, so that of two first declarers neither skips the other's messages.
    offsets = admin.group_offsets(channel, group, topic, queues)
    if note and born and note.get("born", 0) > born + _SAME_BIRTH_MS:
        # It was declared here while every master that knew it was away, and so began too late.
        earlier = admin.offsets_at(channel, topic, len(starts), born)
        admin.set_offsets(channel, group, topic, {q: at for q, at in enumerate(earlier) if at < starts[q]})
        note, starts, offsets = None, earlier, admin.group_offsets(channel, group, topic, queues)
    if not note and settings is not None:
        starts = [start if offset is None else offset for start, offset in zip(starts, offsets, strict=False)]
        note = {"ordered": address.ordered, "starts": starts} | ({"born": first_born} if first_born else {})
        admin.write_group(channel, group, settings, names.target(address), note)
    if settings is not None and copy != address.ordered:
        # This master may have the shared topic alone.
        with suppress(Missing):
            admin.set_offset(channel, group, dead, _ORDERED, int(address.ordered))
    for queue, (start, offset) in enumerate(zip(starts, offsets, strict=False)):
        if offset is None:
            admin.set_offset(channel, group, topic, queue, start)
    if _can_fail_over(cluster, share):
        for source in names.sources(address):
            skipped_timers.begin(channel, group, source)
    return first_born


def _can_fail_over(cluster: Cluster, share: Share) -> bool:
    return share.master in cluster.replicated or admin.has_controller(cluster.channel(share.address))


def _now(channel: Channel) -> int:
    """In the master's time, which it tells to the second."""
    earliest = admin.clock_ms(channel)
    return now_ms() if earliest is None else min(max(now_ms(), earliest), earliest + 1000)


def _first_starts(cluster: Cluster, address: Address, share: Share, born: int | None) -> list[int]:
    channel, topic, queues = cluster.channel(share.address), names.shared_topic(address), share.read_queues
    offsets = admin.group_offsets(channel, names.consumer_group(address), topic, queues)
    if None not in offsets:
        return [offset or 0 for offset in offsets]
    log = NoteLog(cluster, share.master, share.address, address)
    if not (logged := log.first_remark()):
        if born is None:
            starts = admin.max_offsets(cluster, channel, topic, queues)
        else:
            starts = admin.offsets_at(channel, topic, queues, born)
        if not _can_fail_over(cluster, share):
            return starts
        logged = log.remark(json.dumps(starts))
    # A queue that was added since holds nothing older than the group.
    return [*json.loads(logged), *[0] * queues][:queues]
