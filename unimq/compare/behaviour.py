"""The contract suite's verdict on a broker, and who does each job there."""

import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from unimq import Error
from unimq.adapter import adapters, load
from unimq.compare.results import Behaviour, BrokerResult
from unimq.port import steady_time
from unimq.testing import start

#: Each job, with the contract test that stands for it.
JOBS = {
    "work queue": "test_work_queue_gives_each_message_to_one_consumer",
    "fanout": "test_each_group_gets_every_message",
    "broadcast": "test_every_broadcast_instance_gets_each_message",
    "key patterns": "test_message_that_matches_several_patterns_arrives_once",
    "header and SQL filters": "test_filters_given_together_must_all_match",
    "ordering": "test_order_holds_for_publish_submit_and_publish_many",
    "redelivery": "test_unsettled_messages_come_back_when_the_client_closes",
    "delay": "test_long_delays_never_hold_up_a_short_one",
    "expiry": "test_expired_message_is_dead_lettered_and_never_handled",
    "retry": "test_retry_reaches_only_the_failing_group",
    "dead letters": "test_six_retries_and_then_the_groups_own_dead_letters",
    "dedup": "test_second_copy_of_a_handled_message_is_dropped",
    "depth": "test_depth_after_a_receive_counts_what_was_fetched_ahead",
    "delete": "test_delete_removes_everything_or_names_the_remedy",
}
#: The asyncio cases repeat the others, and the rest put Redis to the test. None says more about a broker.
_LEFT_OUT = ("asyncio", "redis_outage", "test_dedup_store.py")
_SHARE_DONE = re.compile(r"\[ *(\d+%)\]$")
_FAILURE = re.compile(r"(?:FAILED|ERROR) \S*::(.+)")
_TELL_EVERY = 30

Progress = Callable[[str], None]


def check(
    result: BrokerResult, broker: str, url: str, dedup_url: str, progress: Progress, *, whole: bool
) -> None:
    """Without `url` the suite starts a stock server. Without `whole` it runs only the jobs' own tests."""
    server = f"--unimq-url={url}" if url else f"--unimq-broker={broker}"
    with ExitStack() as redis:
        # The suite's processes could not share a store that is in memory.
        if dedup_url.lower().startswith("memory:"):
            dedup_url = redis.enter_context(start("redis")).url
        result.contract = _run_suite([server, f"--unimq-dedup-url={dedup_url}"], whole, progress)
    for job, test in JOBS.items():
        outcome = result.contract.get(test, "not run")
        done_by = "nobody" if outcome == "Unsupported" else adapters()[broker].jobs.get(job, "unimq")
        result.jobs[job] = Behaviour(done_by, outcome)


def _run_suite(servers: list[str], whole: bool, progress: Progress) -> dict[str, str]:
    suite = importlib.util.find_spec("unimq_contract")
    assert suite and suite.origin
    chosen = f"not ({' or '.join(_LEFT_OUT)})" + ("" if whole else f" and ({' or '.join(JOBS.values())})")
    with TemporaryDirectory() as folder:
        # An empty configuration, so that no project's applies.
        Path(folder, "pytest.ini").touch()
        options = [
            "-v",
            "--color=no",
            "-c",
            "pytest.ini",
            "--basetemp=files",
            "--timeout=240",
            "--unimq-results=results",
        ]
        last_line, told_at = "", steady_time()

        def read(line: str) -> None:
            nonlocal last_line, told_at
            last_line = line.strip() or last_line
            if failure := _FAILURE.match(line):
                progress(failure[1])
            elif (share := _SHARE_DONE.search(line)) and steady_time() - told_at > _TELL_EVERY:
                progress(f"{share[1]} of the contract suite")
                told_at = steady_time()

        status = _pytest([*options, "-k", chosen, os.path.dirname(suite.origin)], servers, folder, read)
        if status not in (0, 1) or not (saved := Path(folder, "results")).exists():
            raise Error(f"the contract suite did not run: {last_line}")
        outcomes: dict[str, str] = load("unimq_contract.results:outcomes", "unimq[compare]")(saved)
    return outcomes


def _pytest(options: list[str], secret_options: list[str], folder: str, read: Progress) -> int:
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        # Other users of the machine can read a process's arguments. pytest cuts a cause to fit COLUMNS.
        env=os.environ | {"PYTEST_ADDOPTS": shlex.join(secret_options), "COLUMNS": "500"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        try:
            for line in process.stdout or ():
                read(line)
        except KeyboardInterrupt:
            # The running test must get to remove what it has made.
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    return process.returncode
