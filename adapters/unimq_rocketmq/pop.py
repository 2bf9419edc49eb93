"""Reading with POP: the broker leases each message to one consumer until it is acknowledged."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from unimq.port import Address, Delivery, Error, Loss, Unavailable, steady_time
from unimq_rocketmq import admin, dead_letters, names, sending, topology
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.leases import Lease, Reader
from unimq_rocketmq.polling import Poller
from unimq_rocketmq.remoting import BATCH, Channel, Code, Reply, Request, Status
from unimq_rocketmq.retention import Watch
from unimq_rocketmq.upkeep import Upkeep

_POLLS_IN_FLIGHT = 4
#: 5.3 does not wake a poll for a message whose lease has run out, so polls stay short.
_POLL_MS = 3000
#: Longer than a poll lasts.
_PAUSE = 5
_EMPTY = (Status.POLL_EMPTY, Status.POLLS_FULL, Status.PULL_EMPTY, Status.BUSY)


@dataclass(eq=False)
class _Poll:
    request: Request
    size: int
    #: A poll cannot be cancelled, so after `give_back` whatever it brings is returned too.
    wanted: bool = True


@dataclass(eq=False)
class _Feed(Reader):
    #: For each queue, the offset after the newest message that this consumer knows the group has had.
    passed: dict[int, int]
    watch: Watch
    polls: list[_Poll] = field(default_factory=list)
    has_more: bool = False
    #: An acknowledgement may have unlocked one of its ordered queues.
    unlocked: bool = False
    rest_until: float = 0.0
    asked_at: float = -math.inf
    checked_at: float = 0.0


def _orphans(feed: Reader) -> tuple[str, ...]:
    return "leases", feed.group, feed.topic, feed.master


class Pop(Poller[_Feed]):
    def __init__(self, cluster: Cluster, address: Address, losses: list[Loss]) -> None:
        self._address = address
        self._group = names.consumer_group(address)
        # With ordered POP the offset passes only what is acknowledged, so dead letters stay countable.
        self._ordered = address.ordered or address.dead
        self._lease = cluster.endpoint.patience
        self._held: dict[Lease, _Feed] = {}
        #: Held since before the last `give_back`, and so outside the window.
        self._kept: set[Lease] = set()
        self._unwanted: list[Lease] = []
        self._renewing: list[Lease] = []
        self._acks: list[tuple[_Feed, Request, bytes]] = []
        self._renew_at = 0.0
        self._taken_back: list[Lease] = []
        self._upkeep = Upkeep(cluster, address, losses)
        super().__init__(cluster, names.sources(address), losses)

    def _new_feed(self, topic: str, share: Share, channel: Channel) -> _Feed:
        noted = not self._address.dead and admin.read_group(channel, self._group)[1]
        is_shared = topic != names.target(self._address)
        queues = share.read_queues if noted or is_shared else 0
        offsets = admin.group_offsets(channel, self._group, topic, queues)
        if is_shared and None in offsets and not self._address.never_declare:
            # This master was away or a replica when the group began. A poll would bring older messages.
            topology.declare(self._cluster, self._address)
            noted = admin.read_group(channel, self._group)[1]
            offsets = admin.group_offsets(channel, self._group, topic, queues)
            if offsets and set(offsets) == {None}:
                raise Unavailable(f"{self._address} could not be declared on {share.master!r}")
        passed = {queue: offset or 0 for queue, offset in enumerate(offsets) if noted}
        watch = self._upkeep.add(Reader(channel, self._group, topic, share.master), share.read_queues)
        feed = _Feed(channel, self._group, topic, share.master, passed, watch)
        for lease in self._cluster.endpoint.memory.pop(_orphans(feed), ()):
            if steady_time() - lease.since < self._lease:
                replace(lease, reader=feed).change(0)
        return feed

    def _drop(self, feed: _Feed) -> None:
        self._upkeep.drop(feed.channel)
        self._leave_behind(feed)
        for lease in [lease for lease, holder in self._held.items() if holder is feed]:
            del self._held[lease]
            self._kept.discard(lease)
            self._taken_back.append(lease)
        self._unwanted = [lease for lease in self._unwanted if lease in self._held]
        self._renewing = [lease for lease in self._renewing if lease in self._held]
        self._acks = [ack for ack in self._acks if ack[0] is not feed]

    def _leave_behind(self, feed: _Feed) -> None:
        """Leases outlive a connection, and a master too. The next feed ends them, so that nothing waits."""
        # During a renewal the terms are unknown, and ending the old ones would make a copy.
        leases = [lease for lease, holder in self._held.items() if holder is feed and not lease.renewal]
        if leases:
            self._cluster.endpoint.memory.setdefault(_orphans(feed), []).extend(leases)

    def taken_back(self) -> list[Lease]:
        leases, self._taken_back = self._taken_back, []
        return leases

    def close(self) -> None:
        for feed in self._feeds.values():
            self._leave_behind(feed)
        self._held.clear()

    def _ask(self, prefetch: int) -> None:
        if self._unwanted:
            self._return(self._unwanted)
        now = steady_time()
        if now > self._renew_at:
            self._renew(now)
        free = prefetch + len(self._kept) - len(self._held)
        for feed in self._feeds.values():
            if feed.channel.stream.failure:
                continue
            room = free - sum(poll.size for poll in feed.polls)
            while now >= feed.rest_until and (
                room > 0
                if not feed.polls
                else feed.has_more and room >= BATCH and len(feed.polls) < _POLLS_IN_FLIGHT
            ):
                self._poll(feed, size := min(room, BATCH), _POLL_MS)
                room -= size
            # The broker wakes a waiting poll while it still has the queue locked, and it may then sleep on.
            if feed.unlocked and free > 0:
                self._poll(feed, min(free, BATCH), 0)
        self._upkeep.advance()

    def _poll(self, feed: _Feed, size: int, wait_ms: int) -> None:
        if steady_time() - feed.asked_at > _PAUSE:
            self._upkeep.look_now(feed.watch)
            self._heed_replies()
        feed.polls.append(_Poll(feed.pop(size, self._lease, wait_ms, ordered=self._ordered), size))
        feed.asked_at, feed.unlocked = steady_time(), False

    def _collect(self) -> list[Delivery]:
        self._collect_renewals()
        self._collect_acks()
        deliveries = []
        for feed in self._feeds.values():
            for poll in [poll for poll in feed.polls if poll.request.reply]:
                feed.polls.remove(poll)
                reply = poll.request.reply
                assert reply
                feed.read_clock(reply)
                feed.has_more = reply.status == Status.OK and reply.fields["restNum"] != "0"
                if reply.status not in _EMPTY:
                    leases = self._hold(feed, reply.ok())
                    if poll.wanted:
                        deliveries += [Delivery(lease.record, lease, lease.redelivered) for lease in leases]
                    else:
                        self._unwanted += leases
                elif reply.status != Status.POLL_EMPTY:
                    feed.rest_until = steady_time() + 0.1
        return deliveries

    def _hold(self, feed: _Feed, reply: Reply) -> list[Lease]:
        leases, passed, went_back = feed.leases_in(reply), feed.passed.copy(), False
        for lease in leases:
            self._held[lease] = feed
            if lease.origin == "0" and lease.queue in passed:
                went_back |= lease.terms[0] < passed[lease.queue]
                if lease.offset >= feed.passed[lease.queue]:
                    feed.passed[lease.queue] = lease.offset + 1
        feed.watch.saw(leases)
        if went_back:
            self._check_group(feed, passed, leases)
        return leases

    def _check_group(self, feed: _Feed, passed: dict[int, int], leases: list[Lease]) -> None:
        """A poll brings a deleted group back, at the topic's oldest message. Put it where it was instead."""
        # Replies that overtake each other go backwards too, so this is not asked for each.
        if steady_time() - feed.checked_at < 1:
            return
        feed.checked_at = steady_time()
        if not admin.read_group(feed.channel, self._group)[1]:
            self.ack(
                [lease for lease in leases if lease.origin == "0" and lease.offset < passed[lease.queue]]
            )
            self._flush()
            for queue, offset in feed.passed.items():
                admin.set_offset(feed.channel, self._group, feed.topic, queue, offset)
            raise Unavailable(f"the consumer group of {self._address} was deleted")

    def _renew(self, now: float) -> None:
        self._renew_at = now + self._lease / 16
        for lease in self._held:
            # The broker would report success for a lease that has run out, and deliver the message again.
            if now - lease.since > self._lease:
                raise Unavailable(f"a lease on a message of {self._address} ran out before it was renewed")
            if now - lease.since > self._lease / 3 and not lease.renewal:
                lease.renewal = lease.change(self._lease)
                self._renewing.append(lease)

    def _collect_renewals(self) -> None:
        for lease in self._renewing:
            if lease.renewal and (reply := lease.renewal.reply):
                lease.renewal = None
                if reply.status != Status.BUSY:
                    lease.renewed(reply.ok())
        if self._renewing:
            deferred = [lease for lease in self._renewing if lease.acked and not lease.renewal]
            self._renewing = [lease for lease in self._renewing if lease.renewal]
            self.ack(deferred)

    def ack(self, receipts: Sequence[Lease]) -> None:
        by_feed: dict[_Feed, list[Lease]] = {}
        for lease in receipts:
            lease.acked = True
            # While it is being renewed, its terms are unknown.
            if not lease.renewal and lease in self._held:
                by_feed.setdefault(self._held.pop(lease), []).append(lease)
        for feed, leases in by_feed.items():
            if self._kept:
                self._kept.difference_update(leases)
            self._send_acks(feed, feed.acknowledgement(leases))

    def _send_acks(self, feed: _Feed, body: bytes) -> None:
        self._acks.append((feed, feed.channel.request(Code.BATCH_ACK, body=body), body))

    def _collect_acks(self) -> None:
        acks, self._acks = self._acks, []
        for feed, request, body in acks:
            if not request.reply:
                self._acks.append((feed, request, body))
            elif request.reply.status == Status.BUSY:
                self._send_acks(feed, body)
            else:
                request.reply.ok()
                feed.unlocked = self._ordered

    def give_back(self, keep: Collection[Lease]) -> None:
        for feed in self._feeds.values():
            for poll in feed.polls:
                poll.wanted = False
        self._flush()
        self._kept = self._held.keys() & keep
        self._return([lease for lease in self._held if lease not in self._kept])

    def _return(self, leases: list[Lease]) -> None:
        """None of them may be in the middle of a renewal."""
        self._unwanted = []
        if not self._ordered and (whole := [lease for lease in leases if not lease.record.unreadable]):
            # A copy is there at once. A lease that is given up takes seconds, and looks like a crash.
            with suppress(Error):
                records = [lease.record for lease in whole]
                refused = sending.send(self._cluster, self._address, records)
                self.ack([lease for index, lease in enumerate(whole) if index not in refused])
        for lease, request in [(lease, lease.change(0)) for lease in leases if not lease.acked]:
            self._held.pop(lease).channel.wait(request)
        self._heed_replies()

    def _heed_replies(self) -> None:
        """Waiting for one reply may have read others, and nothing else would end the wait for those."""
        self._cluster.network.wake()

    def finish(self) -> None:
        self._drop_failed_feeds()
        self._flush()
        self._upkeep.finish()
        self._await_prompt_polls()
        # Closing ends the polls. Left open, they would lease the messages that are now given back.
        for feed in self._feeds.values():
            if feed.polls:
                feed.channel.stream.close()
            feed.polls.clear()
        for (_, share), feed in self._feeds.items():
            feed.channel = self._cluster.channel(share.address)
        self._return(list(self._held))
        self._flush()
        for (_, share), feed in self._feeds.items() if self._address.dead else ():
            dead_letters.copy_cursor(self._cluster, feed, share.read_queues)

    def _await_prompt_polls(self) -> None:
        """What an unread reply holds would stay leased, and be missed by everyone until that ends."""
        end = steady_time() + self._cluster.deadline.left / 3
        while steady_time() < end and any(
            feed.polls and steady_time() - feed.asked_at < (1 if feed.has_more else 0.1)
            for feed in self._feeds.values()
        ):
            self._listen(0.01)
            self._collect()

    def _flush(self) -> None:
        while self._renewing or self._acks:
            for lease in self._renewing:
                if lease.renewal:
                    lease.reader.channel.wait(lease.renewal)
            for feed, request, _ in self._acks:
                feed.channel.wait(request)
            self._collect()
