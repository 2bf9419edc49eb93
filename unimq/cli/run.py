"""`unimq run`."""

import os

from unimq.cli.connecting import required
from unimq.cli.supervisor import supervise
from unimq.cli.worker import Watcher, serve


def run(url: str, target: str, workers: int | None) -> None:
    # For the workers, whose arguments anyone can read, and for the application's own `connect()`.
    os.environ["UNIMQ_URL"] = required(url)
    if workers:
        supervise(target, workers)
    else:
        serve(target, Watcher())
