"""`unimq move`."""

import json
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import unimq
from unimq.admin import Admin, Move, on_stop_signals
from unimq.cli.connecting import existing
from unimq.cli.output import note, show

_PROGRESS_EVERY = 2.0


def run(
    addresses: list[str], source_url: str, target_url: str, follow: bool, ordered: bool | None, as_json: bool
) -> None:
    stop = threading.Event()
    with Admin(source_url) as old, Admin(target_url) as new:
        # All of them first, because preparing a move leaves marks on both brokers.
        for source in map(old.address, addresses):
            with existing(source, "Check the name, and that --from is the old broker"):
                old.check_exists(source.dead_letters)
        moves = {address: old.move(address, new, ordered) for address in dict.fromkeys(addresses)}
        with on_stop_signals(stop.set), ThreadPoolExecutor(len(moves)) as pool:
            note(f"Moving {', '.join(moves)}" + (" until Ctrl-C..." if follow else "..."))
            runs = {address: pool.submit(move.run, stop, follow=follow) for address, move in moves.items()}
            shown = dict.fromkeys(moves, 0)
            while (state := wait(runs.values(), _PROGRESS_EVERY, FIRST_EXCEPTION)).not_done:
                if any(done.exception() for done in state.done):
                    break
                for address, move in moves.items():
                    if move.counts.total != shown[address]:
                        shown[address] = move.counts.total
                        note(f"{_describe(address, move)} so far")
            interrupted = stop.is_set() and not follow
            stop.set()
    for address, move in moves.items():
        left = None if runs[address].exception() else runs[address].result()
        counts = {name: int(counter) for name, counter in vars(move.counts).items()}
        show(
            json.dumps({"address": address} | counts | {"left": left})
            if as_json
            else _describe(address, move)
        )
    left_behind = sum(run.result() for run in runs.values())
    if interrupted:
        raise KeyboardInterrupt
    if left_behind:
        raise unimq.Unavailable(
            "the old broker still has messages, or consumers that may hold some. "
            "Stop its publishers and consumers, and run this again"
        )


def _describe(address: str, move: Move) -> str:
    counts = move.counts
    return (
        f"{address}: moved {int(counts.messages)} messages, {int(counts.waiting)} waiting "
        f"and {int(counts.dead_letters)} dead letters"
    )
