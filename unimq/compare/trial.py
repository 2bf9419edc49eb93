"""Everything that is measured on one broker."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import unimq
from unimq.admin import Admin
from unimq.compare import behaviour, failover, latency, speed
from unimq.compare.accounting import Series, as_run
from unimq.compare.results import REPLICATED, BrokerResult, Run, Workload
from unimq.port import steady_time
from unimq.record import new_id
from unimq.testing import Server, start
from unimq.testing.cleanup import cleaning_up
from unimq.testing.target import Target

#: Short, so that the IDs soon leave a Redis that is not ours.
_DEDUP_WINDOW = 120
_BEFORE_A_KILL = 1000
INTERRUPTED = "it was interrupted"


class Trial:
    def __init__(
        self,
        target: Target,
        workload: Workload,
        dedup_url: str,
        progress: Callable[[str], None],
        replicated: bool = False,
    ) -> None:
        label = target.label + (REPLICATED if replicated else "")
        self.result = BrokerResult(label)
        self._target = target
        self._replicated = replicated
        self._workload = workload
        self._dedup_url = dedup_url
        self._progress: Callable[[str], None] = lambda step: progress(f"{label}: {step}")
        self._name = f"unimq-compare-{new_id()[:12]}"

    def run(self, *, contract: bool, whole_contract: bool) -> BrokerResult:
        """A broker that fails gets a result that says so."""
        try:
            with ExitStack() as started:
                if url := self._target.url:
                    with self._cleaning_up(url):
                        self._measure(url, None)
                else:
                    server = started.enter_context(self._start())
                    self._measure(server.url, server)
                    # The whole suite kills servers, so it needs its own.
                    if whole_contract:
                        started.close()
                    else:
                        url = server.url
                if contract:
                    self._check_behaviour(url, whole_contract)
        except KeyboardInterrupt:
            self.result.failure = INTERRUPTED
            raise
        except Exception as error:
            self.result.failure = str(error) if isinstance(error, unimq.Error) else repr(error)
            self._progress(f"failed: {self.result.failure}")
        return self.result

    def _check_behaviour(self, url: str, whole: bool) -> None:
        self._progress("running the contract suite")
        behaviour.check(self.result, self._target.broker, url, self._dedup_url, self._progress, whole=whole)
        if self._target.url and self.result.jobs["delete"].outcome == "Unsupported":
            self._progress("the suite's emptied queues stay behind, with names like unimqXXXXXX")

    @contextmanager
    def _cleaning_up(self, url: str) -> Iterator[None]:
        """What stays behind is told, and hides no result."""
        removal = ExitStack()
        removal.enter_context(cleaning_up(url, lambda name: self._name in name, strict=True))
        try:
            yield
        finally:
            try:
                removal.close()
            except unimq.Error as error:
                self._progress(f"objects with {self._name} in their names stay behind: {error}")

    def _start(self) -> Server:
        self._progress("starting")
        settings = self._target.adapter.flush_settings
        server = start(self._target.broker, settings=settings, replicated=self._replicated)
        if not self._target.in_process:
            self.result.server["start_s"] = round(steady_time() - server.launched_at, 2)
        return server

    def _measure(self, url: str, server: Server | None) -> None:
        server = None if self._target.in_process else server
        with (
            Admin(url) as admin,
            unimq.connect(url, dedup=self._dedup_url, dedup_window=_DEDUP_WINDOW) as deduped,
        ):
            if server:
                self.result.server["idle_mb"] = round(server.memory() / 1e6)
            self._rounds(admin, deduped, url)
            if server:
                self.result.server["loaded_mb"] = round(server.memory() / 1e6)
                if self._replicated:
                    self._progress("killing the leader")
                    run = failover.measure(admin.client, f"{self._name}-killed", server, self._workload)
                    self.result.runs["failover"] = [run]
                else:
                    self._progress("recovering from kill -9")
                    self.result.runs["recovery"] = [self._recover(admin.client, server)]

    def _rounds(self, admin: Admin, deduped: unimq.Client, url: str) -> None:
        workload, runs, plain = self._workload, self.result.runs, admin.client
        for number in range(1 - workload.warm_up_rounds, workload.rounds + 1):
            self._progress(f"round {number} of {workload.rounds}" if number > 0 else "warming up")
            # Each time, because a broker that has only just started may not tell.
            self.result.version, self.result.durability = admin.call(lambda connection: connection.describe())
            for work, run in speed.one_round(plain, deduped, self._name, workload):
                if number > 0:
                    runs.setdefault(work, []).append(run)
                elif run.lost:
                    raise unimq.Error(f"{run.lost} messages were lost in {work}, while warming up")
            if number > 0 and not self._target.in_process:
                runs.setdefault("latency", []).append(latency.measure(plain, url, self._name, workload))

    def _recover(self, client: unimq.Client, server: Server) -> Run:
        """From the kill until a client that lived through it has handled what was confirmed before."""
        queue = client.queue(f"{self._name}-killed")
        series = Series(min(_BEFORE_A_KILL, self._workload.count), self._workload.size)
        queue.publish_many(series)
        killed_at = time.perf_counter()
        server.kill()
        server.restart()
        account = speed.drain(queue, series, self._workload)
        return as_run({"seconds": round(account.watch.stopped_at - killed_at, 2)}, account)
