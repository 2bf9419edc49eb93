"""Reading with POP: the broker leases each message to one consumer until it is acknowledged."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from unimq.port import Address, Delivery, Unavailable, steady_time
from unimq.record import Record, new_id
from unimq_rocketmq import admin, codec, names, sending
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.polling import Poller
from unimq_rocketmq.remoting import BATCH, Channel, Code, Reply, Request, Status

_POLLS_IN_FLIGHT = 4
#: 5.3 does not wake a poll for a message whose lease has run out, so polls stay short.
_POLL_MS = 3000
_EMPTY = (Status.POLL_EMPTY, Status.POLLS_FULL, Status.PULL_EMPTY, Status.BUSY)


@dataclass(eq=False)
class _Feed:
    channel: Channel
    topic: str
    master: str
    #: For each queue, the offset after the newest message that this consumer knows the group has had.
    passed: dict[int, int]
    polls: list[tuple[Request, int]] = field(default_factory=list)
    has_more: bool = False
    #: An acknowledgement may have unlocked one of its ordered queues.
    unlocked: bool = False
    rest_until: float = 0.0
    asked_at: float = 0.0
    checked_at: float = 0.0


@dataclass(slots=True, eq=False)
class _Lease:
    feed: _Feed
    record: Record
    #: "0" for the topic itself, "1" or "2" for the topic of its lapsed messages.
    origin: str
    queue: int
    offset: int
    #: The first offset of its batch, the time, the length and the broker's own queue for this lease.
    terms: tuple[int, int, int, int]
    since: float
    renewal: Request | None = None
    acked: bool = False


class Pop(Poller[_Feed]):
    def __init__(self, cluster: Cluster, address: Address) -> None:
        self._address = address
        self._group = names.consumer_group(address)
        # With ordered POP the offset passes only what is acknowledged, so dead letters stay countable.
        self._ordered = address.ordered or address.dead
        self._lease = cluster.endpoint.patience
        self._held: dict[_Lease, None] = {}
        self._renewing: list[_Lease] = []
        self._acks: list[tuple[_Feed, Request, bytes]] = []
        self._renew_at = 0.0
        super().__init__(cluster, names.sources(address))

    def _new_feed(self, topic: str, share: Share, channel: Channel) -> _Feed:
        noted = not self._address.dead and admin.read_group(channel, self._group)[1]
        offsets = admin.group_offsets(channel, self._group, topic, share.read_queues if noted else 0)
        return _Feed(
            channel, topic, share.master, {queue: offset or 0 for queue, offset in enumerate(offsets)}
        )

    def _ask(self, prefetch: int) -> None:
        now = steady_time()
        if now > self._renew_at:
            self._renew(now)
        for feed in self._feeds.values():
            room = prefetch - len(self._held) - sum(size for _, size in feed.polls)
            while now >= feed.rest_until and (
                room > 0
                if not feed.polls
                else feed.has_more and room >= BATCH and len(feed.polls) < _POLLS_IN_FLIGHT
            ):
                size = min(room, BATCH)
                feed.polls.append((self._pop(feed, size), size))
                feed.asked_at = now
                feed.unlocked = False
                room -= size
            # The broker wakes a waiting poll while it still has the queue locked, and it may then sleep on.
            if feed.unlocked and (size := min(prefetch - len(self._held), BATCH)) > 0:
                feed.polls.append((self._pop(feed, size, wait_ms=0), size))
                feed.asked_at, feed.unlocked = now, False

    def _pop(self, feed: _Feed, size: int, wait_ms: int = _POLL_MS) -> Request:
        fields = {"consumerGroup": self._group, "topic": feed.topic, "queueId": -1, "maxMsgNums": size}
        # With a born time, clock skew would fail polls. Offsets are set, so initMode is a last resort.
        fields |= {
            "invisibleTime": int(self._lease * 1000),
            "pollTime": wait_ms,
            "bornTime": 0,
            "initMode": 0,
        }
        if self._ordered:
            fields |= {"order": "true", "attemptId": new_id()}
        return feed.channel.request(Code.POP, fields)

    def _collect(self) -> list[Delivery]:
        self._collect_renewals()
        self._collect_acks()
        deliveries = []
        for feed in self._feeds.values():
            for poll in [poll for poll in feed.polls if poll[0].reply]:
                feed.polls.remove(poll)
                reply = poll[0].reply
                assert reply
                feed.has_more = reply.status == Status.OK and reply.fields["restNum"] != "0"
                if reply.status not in _EMPTY:
                    deliveries += self._lease_out(feed, reply.ok())
                elif reply.status != Status.POLL_EMPTY:
                    feed.rest_until = steady_time() + 0.1
        return deliveries

    def _lease_out(self, feed: _Feed, reply: Reply) -> list[Delivery]:
        fields, now = reply.fields, steady_time()
        timing = int(fields["popTime"]), int(fields["invisibleTime"]), int(fields["reviveQid"])
        starts = {
            (origin, int(queue)): int(start) for origin, queue, start in _table(fields, "startOffsetInfo")
        }
        repeats = {place for _, place, count in _table(fields, "orderCountInfo") if count != "0"}
        passed = feed.passed.copy()
        deliveries = []
        for stored in codec.decode(reply.body):
            if stored.receipt:
                start, popped_at, length, revive_queue, origin = stored.receipt.split(" ")[:5]
                terms = int(start), int(popped_at), int(length), int(revive_queue)
            else:
                origin = "0" if stored.topic == feed.topic else "2" if "+" in stored.topic else "1"
                terms = starts[origin, stored.queue], *timing
            if origin == "0" and stored.offset >= feed.passed.get(stored.queue, stored.offset + 1):
                feed.passed[stored.queue] = stored.offset + 1
            lease = _Lease(feed, stored.record, origin, stored.queue, stored.offset, terms, now)
            self._held[lease] = None
            again = stored.redelivered or bool(repeats and f"qo{stored.queue}%{stored.offset}" in repeats)
            deliveries.append(Delivery(stored.record, lease, again))
        if any(origin == "0" and start < passed.get(queue, 0) for (origin, queue), start in starts.items()):
            self._check_group(feed, passed, [delivery.receipt for delivery in deliveries])
        return deliveries

    def _check_group(self, feed: _Feed, passed: dict[int, int], leases: list[_Lease]) -> None:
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
                lease.renewal = self._change(lease, self._lease)
                self._renewing.append(lease)

    def _change(self, lease: _Lease, seconds: float) -> Request:
        feed = lease.feed
        topic = (
            feed.topic
            if lease.origin == "0"
            else f"%RETRY%{self._group}{'_+'[lease.origin == '2']}{feed.topic}"
        )
        receipt = " ".join(map(str, (*lease.terms, lease.origin, feed.master, lease.queue, lease.offset)))
        fields = {
            "consumerGroup": self._group,
            "topic": topic,
            "queueId": lease.queue,
            "offset": lease.offset,
        }
        return feed.channel.request(
            Code.CHANGE_LEASE, fields | {"extraInfo": receipt, "invisibleTime": int(seconds * 1000)}
        )

    def _collect_renewals(self) -> None:
        for lease in self._renewing:
            if lease.renewal and (reply := lease.renewal.reply):
                lease.renewal = None
                if reply.status != Status.BUSY:
                    fields = reply.ok().fields
                    # A renewed lease is a batch of one. Under its old start, an ack is taken and ignored.
                    timing = int(fields["popTime"]), int(fields["invisibleTime"]), int(fields["reviveQid"])
                    lease.terms, lease.since = (lease.offset, *timing), steady_time()
        if self._renewing:
            deferred = [lease for lease in self._renewing if lease.acked and not lease.renewal]
            self._renewing = [lease for lease in self._renewing if lease.renewal]
            self.ack(deferred)

    def ack(self, receipts: Sequence[_Lease]) -> None:
        batches: dict[tuple[_Feed, str, int, tuple[int, int, int, int]], int] = {}
        for lease in receipts:
            lease.acked = True
            # While it is being renewed, its terms are unknown.
            if not lease.renewal:
                del self._held[lease]
                batch = lease.feed, lease.origin, lease.queue, lease.terms
                batches[batch] = batches.get(batch, 0) | 1 << lease.offset - lease.terms[0]
        entries: dict[_Feed, list[dict[str, object]]] = {}
        for (feed, origin, queue, (start, popped_at, length, revive_queue)), bits in batches.items():
            bit_set = base64.b64encode(bits.to_bytes((bits.bit_length() + 7) // 8, "little")).decode()
            place = {"c": self._group, "t": feed.topic, "r": origin, "so": start, "q": queue}
            entries.setdefault(feed, []).append(
                place | {"rq": revive_queue, "pt": popped_at, "it": length, "b": bit_set}
            )
        for feed, acks in entries.items():
            self._send_acks(feed, json.dumps({"brokerName": feed.master, "acks": acks}).encode())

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

    def finish(self) -> None:
        self._flush()
        self._await_prompt_polls()
        # Closing ends the polls. Left open, they would lease the messages that are now given back.
        for feed in self._feeds.values():
            if feed.polls:
                feed.channel.stream.close()
            feed.polls.clear()
        for (_, share), feed in self._feeds.items():
            feed.channel = self._cluster.channel(share.address)
        held = list(self._held)
        if self._ordered:
            for lease, request in [(lease, self._change(lease, 0)) for lease in held]:
                lease.feed.channel.wait(request)
        elif held:
            # A copy is there at once. A lease that is given up takes seconds, and looks like a crash.
            held = [lease for lease in held if not lease.record.unreadable]
            refused = sending.send(
                self._cluster, names.target(self._address), [lease.record for lease in held]
            )
            self.ack([lease for index, lease in enumerate(held) if index not in refused])
            self._flush()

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
                    lease.feed.channel.wait(lease.renewal)
            for feed, request, _ in self._acks:
                feed.channel.wait(request)
            self._collect()


def _table(fields: dict[str, str], name: str) -> list[list[str]]:
    return [row.split(" ") for row in (fields.get(name) or "").split(";") if row]
