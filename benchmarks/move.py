"""`unimq move` of 100,000 messages of 1 KiB, beside each broker's own bulk rate in the same run.

python benchmarks/move.py [BROKER BROKER...]
"""

import itertools
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
from measuring import BODY, BROKERS, drain, heading, measure, row

import unimq
from unimq.testing import start

COUNT, FEW = 100_000, 10_000


def move(old, new, name):
    """Seconds, and peak megabytes."""
    command = [sys.executable, "-m", "unimq.cli", "move", name, "--from", old, "--to", new, "--unordered"]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss / 1e6)
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def main(brokers):
    heading("From", "To", "Moved a second", "Of the slower bulk rate", "Memory for 10,000 and 100,000")
    with ExitStack() as stack:
        urls = {broker: stack.enter_context(start(broker)).url for broker in brokers}
        clients = {broker: stack.enter_context(unimq.connect(url, dedup="")) for broker, url in urls.items()}
        bulk = {}
        for broker, client in clients.items():
            for _ in range(2):
                queue = client.queue("bulk")
                bulk[broker] = measure(
                    COUNT // 2, lambda queue=queue: queue.publish_many([BODY] * (COUNT // 2))
                ).rate
                drain(queue, COUNT // 2)
        # Each backlog goes round all the brokers, so that every one is read from and written to.
        for count in (FEW, COUNT):
            clients[brokers[0]].queue(f"q{count}").publish_many(itertools.repeat(BODY, count))
        for old, new in itertools.pairwise([*brokers, brokers[0]]):
            (_, small), (seconds, large) = (move(urls[old], urls[new], f"q{count}") for count in (FEW, COUNT))
            rate = COUNT / seconds
            row(
                old,
                new,
                f"{rate:,.0f}",
                f"{rate / min(bulk[old], bulk[new]):.2f}",
                f"{small:.0f} and {large:.0f} MB",
            )


if __name__ == "__main__":
    main(sys.argv[1:] or BROKERS)
