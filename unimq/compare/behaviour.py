"""The contract suite's verdict on a broker, and who does each job there."""

import importlib.util
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from unimq.adapter import adapters, load
from unimq.compare.results import Behaviour, BrokerResult
from unimq.errors import Error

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


def check(result: BrokerResult, broker: str, url: str, dedup_url: str, *, whole: bool) -> None:
    """Without `url` the suite starts a stock server. Without `whole` it runs only the jobs' own tests."""
    result.contract = _run_suite(broker, url, dedup_url, whole)
    for job, test in JOBS.items():
        outcome = result.contract.get(test, "not run")
        done_by = "nobody" if outcome == "Unsupported" else adapters()[broker].jobs.get(job, "unimq")
        result.jobs[job] = Behaviour(done_by, outcome)


def _run_suite(broker: str, url: str, dedup_url: str, whole: bool) -> dict[str, str]:
    suite = importlib.util.find_spec("unimq_contract")
    assert suite and suite.origin
    # The asyncio tests repeat the others under the same names, and say nothing more about a broker.
    chosen = "not test_asyncio.py" + ("" if whole else f" and ({' or '.join(JOBS.values())})")
    servers = [f"--unimq-url={url}" if url else f"--unimq-broker={broker}"]
    # The suite's processes could not share a store that is in memory.
    servers += [] if dedup_url.lower().startswith("memory:") else [f"--unimq-dedup-url={dedup_url}"]
    with TemporaryDirectory() as folder:
        # An empty configuration, so that no project's applies.
        Path(folder, "pytest.ini").touch()
        options = ["-q", "-c", "pytest.ini", "--basetemp=files", "--timeout=240", "--unimq-results=results"]
        status, output = _pytest([*options, "-k", chosen, os.path.dirname(suite.origin)], servers, folder)
        if status not in (0, 1) or not (saved := Path(folder, "results")).exists():
            raise Error(f"the contract suite did not run: {output.strip().rpartition(os.linesep)[2]}")
        outcomes: dict[str, str] = load("unimq_contract.results:outcomes", "unimq[compare]")(saved)
    return outcomes


def _pytest(options: list[str], secret_options: list[str], folder: str) -> tuple[int, str]:
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        # Other users of the machine can read a process's arguments.
        env=os.environ | {"PYTEST_ADDOPTS": shlex.join(secret_options)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        try:
            output = process.communicate()[0]
        except KeyboardInterrupt:
            # The running test must get to remove what it has made.
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    return process.returncode, output
