"""The storm on one node: the broker, the consumers and the link between them break in turn."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import unimq
from unimq.testing import eventually
from unimq_contract.load import THREADS, Load
from unimq_contract.relay import Relay
from unimq_contract.support import with_option

FAULTS = (
    "kill_broker",
    "restart_broker",
    "kill_consumer",
    "redeploy",
    "cut",
    "freeze",
    "drop_replies",
    "drop_requests",
)


class OutageStorm(Load):
    def __init__(self, server, redis_url, ledger, name, seed, interface):
        super().__init__(with_option(redis_url, "lease=5"), ledger, name, seed, interface)
        #: After each return of the broker, the seconds until a publish and until a handler call.
        self.resumed_after = []
        self._server = server
        self._progress = threading.Condition()
        self._allowed = 0.0
        self._over = False

    def run(self, messages, faults, seconds=0):
        """Returns what went wrong. The faults are spread over the messages, and those over `seconds`."""
        with self._stack as stack:
            self._relay = stack.enter_context(Relay(self._server.url))
            self._begin(with_option(self._relay.url, "heartbeat=2"))
            pool = stack.enter_context(ThreadPoolExecutor(THREADS))
            stack.callback(self._allow, 1, over=True)
            senders = [pool.submit(self._publish, n, messages // THREADS, seconds) for n in range(THREADS)]
            for number, fault in enumerate(faults, 1):
                # Each fault meets publishers that are at work, and leaves them work to resume with.
                self._allow((number + 0.5) / (len(faults) + 1))
                share = messages * number / (len(faults) + 1)
                eventually(lambda share=share: len(self.confirmed) >= share, timeout=120 + seconds)
                getattr(self, fault)()
            self._allow(1)
            for sender in senders:
                sender.result()
            return self._verdict()

    def _allow(self, share, over=False):
        with self._progress:
            self._allowed, self._over = share, over
            self._progress.notify_all()

    def _publish(self, thread, count, seconds):
        chance, began = random.Random(f"{self._seed} {thread} pace"), time.monotonic()
        for number, (body, options) in zip(range(count), self._messages(thread), strict=False):
            time.sleep(max(0, began + seconds * (number + chance.random()) / count - time.monotonic()))
            with self._progress:
                self._progress.wait_for(lambda number=number: number < self._allowed * count)
            while not self._over:
                with suppress(unimq.Unavailable):
                    self.confirmed.append(self._topic.publish(body, **options))
                    break

    def kill_broker(self):
        self._server.kill()
        self.restart_broker()

    def restart_broker(self):
        self._server.restart()
        ready, probe = time.time(), f"probe-{len(self.confirmed)}-{len(self.resumed_after)}"
        self.confirmed.append(self._topic.publish({}, id=probe))
        published = time.time()
        called = eventually(lambda: [entry.at for entry in self._ledger.entries("start") if entry.at > ready])
        self.resumed_after.append((published - ready, called[0] - ready))

    def cut(self):
        self._relay.cut()

    def freeze(self):
        self._relay.freeze()
        time.sleep(self._chance.uniform(1, 8))
        self._relay.thaw()

    def drop_replies(self):
        self._relay.drop("replies")

    def drop_requests(self):
        self._relay.drop("requests")
