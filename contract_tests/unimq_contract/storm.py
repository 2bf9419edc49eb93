"""The soak: publish from many threads while things break, then judge the run.

Run it as `python -m unimq_contract.storm BROKER --minutes 10`, with or without `--replicated`.
"""

import argparse
import itertools
import logging
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from unimq.testing import start
from unimq_contract import failovers, outages
from unimq_contract.worker import Ledger


def _options():
    parser = argparse.ArgumentParser(description="Start a broker and Redis, and break things under load.")
    parser.add_argument("broker")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=int, default=200, help="messages a second")
    parser.add_argument("--client", choices=["threads", "asyncio"], default="threads")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--setting", action="append", default=[], metavar="NAME=VALUE", help="for the broker")
    add = parser.add_argument
    add("--replicated", nargs="?", const=True, default=False, metavar="FORM", help="fail over between nodes")
    add("--redis", default=True, metavar="FORM", help="with --replicated: cluster, instead of Sentinel")
    return parser.parse_args()


def _on_one_node(server, redis, ledger, options):
    seconds = options.minutes * 60
    faults = [outages.FAULTS[n % len(outages.FAULTS)] for n in range(int(seconds / 15))]
    random.Random(options.seed).shuffle(faults)
    storm = outages.OutageStorm(server, redis.url, ledger, "storm", options.seed, options.client)
    found = storm.run(int(seconds * options.rate), faults, seconds)
    slowest = max(map(max, storm.resumed_after), default=0)
    return storm.confirmed, Counter(faults), {"slowest to resume after the broker was ready": slowest}, found


def _replicated(server, redis, ledger, options):
    def faults():
        chance, began = random.Random(options.seed), time.monotonic()
        count = len(failovers.FAULTS)
        rounds = ([*chance.sample(failovers.FAULTS, count), "replace_consumers"] for _ in itertools.count())
        for fault in itertools.chain.from_iterable(rounds):
            if (passed := time.monotonic() - began) > options.minutes * 60:
                return
            print(f"{passed:.0f} s: {fault}", flush=True)
            yield fault

    storm = failovers.FailoverStorm(server, redis, ledger, "storm", options.seed, options.client)
    found = storm.run(faults(), options.rate)
    return storm.confirmed, storm.faults, storm.figures, found


def main():
    options = _options()
    print(f"seed {options.seed}. The consumers log each outage on stderr.", flush=True)
    logging.getLogger("unimq").setLevel(logging.CRITICAL)
    settings = dict(setting.split("=", 1) for setting in options.setting)
    with (
        start(options.broker, settings=settings, replicated=options.replicated) as server,
        start("redis", replicated=options.replicated and options.redis) as redis,
        tempfile.TemporaryDirectory() as folder,
    ):
        run = _replicated if options.replicated else _on_one_node
        confirmed, faults, figures, found = run(server, redis, Ledger(Path(folder, "ledger")), options)
    print(f"{len(confirmed):,} messages confirmed, through {dict(faults)}")
    for name, figure in figures.items():
        print(f"{name}: {figure:.1f} s" if isinstance(figure, float) else f"{name}: {figure:,}")
    print(*found[:50], f"{len(found)} faults", sep="\n")
    raise SystemExit(bool(found))


if __name__ == "__main__":
    main()
