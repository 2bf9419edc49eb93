"""A consumer that a test can kill, and the ledger where it notes every handler call.

It is a process of its own. On a broker that other processes cannot reach it is a client in this one,
and dies by closing with no time to finish anything.

A message's JSON body says what the handler does: `fail` that many attempts, `sleep` seconds, `freeze` the
process for whole seconds by holding the GIL, or `die`.
"""

import contextlib
import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import unimq
from unimq.adapter import adapters, find_adapter
from unimq.admin import Observer, observing
from unimq.testing.inbox import eventually
from unimq_contract.blocking import connecting, running_in

_ONE_DEATH = threading.Lock()


class Entry(NamedTuple):
    #: "start", "done" or "failed".
    event: str
    id: str
    attempt: int
    worker: str
    #: Or the task, with asyncio.
    thread: int
    source: str
    order_key: str | None
    at: float


class Ledger:
    """One file that all workers append to, so its order is the true order."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()
        self._entries = []
        self._read = 0

    def entries(self, event=None, id=None):
        with self.path.open("rb") as file:
            file.seek(self._read)
            complete = file.read().rpartition(b"\n")
        self._read += len(complete[0] + complete[1])
        self._entries += [Entry(*json.loads(line)) for line in complete[0].splitlines()]
        return [e for e in self._entries if event in (None, e.event) and id in (None, e.id)]

    def ids(self, event):
        return [entry.id for entry in self.entries(event)]

    def wait(self, event, ids, timeout=60):
        """Wait until each of these messages has had this event."""
        wanted = set(ids)
        try:
            eventually(lambda: wanted <= set(self.ids(event)), timeout=timeout)
        except AssertionError:
            missing = sorted(wanted - set(self.ids(event)))
            raise AssertionError(
                f"no {event!r} for {len(missing)} messages, such as {missing[:10]}"
            ) from None


def open_source(mq, source, ordered, keys):
    topic, _, group = source.partition("/")
    return mq.topic(topic).group(group, keys, ordered=ordered) if group else mq.queue(source, ordered=ordered)


class _Application(Observer):
    def __init__(self, ledger, name, url, dedup, source, ordered=False, keys=None, **options):
        self.dead = threading.Event()
        self.discarded = threading.Event()
        self.die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        self._ledger = os.open(ledger, os.O_WRONLY | os.O_APPEND)
        self._name, self._path, self._hangs = name, source, options.pop("hangs", False)
        self._options = options
        self._connection_class = adapters()[find_adapter(url)[0]].connection_class()
        self.loops = contextlib.ExitStack()
        connect = self.loops.enter_context(connecting(options.pop("interface", "threads")))
        with observing(self):
            self.mq = connect(url, dedup=dedup)
        self._source = open_source(self.mq, source, ordered, keys)

    def opened(self, prefix, close):
        # Unlike the asyncio client's own `close`, this does not cancel handlers, and nor does a death.
        self.cut_off = close

    def drop_dead(self):
        """Close with no time to finish, and without the last words by which a close differs from a death."""
        closer, kind = threading.Thread(target=self.cut_off, args=[0]), self._connection_class
        with _ONE_DEATH:
            real = kind.set_tally
            with patch.object(
                kind, "set_tally", lambda *args: threading.current_thread() is closer or real(*args)
            ):
                closer.start()
                closer.join()

    def start(self):
        """Consume. Or else take `pulls` messages and settle none, or replay the dead letters."""
        if count := self._options.get("pulls"):
            while count:
                for message in self._source.receive(count):
                    self._note("start", message)
                    count -= 1
        elif self._options.get("replays"):
            threading.Thread(target=self._replay, daemon=True).start()
        else:
            retry = unimq.Retry(**self._options.pop("retry", {}))
            self._source.consume(self._handle, retry=retry, **self._options)

    def _replay(self):
        with contextlib.suppress(unimq.Error):
            self._source.dead_letters.replay()

    def _note(self, event, message):
        if self.dead.is_set():
            self._hang()
        thread, now = running_in(), time.time()
        entry = Entry(
            event, message.id, message.attempt, self._name, thread, self._path, message.order_key, now
        )
        os.write(self._ledger, json.dumps(entry).encode() + b"\n")

    def _hang(self):
        self.discarded.wait()
        raise RuntimeError("this worker was killed")

    def _handle(self, message):
        self._note("start", message)
        orders = message.json()
        if self._hangs:
            self._hang()
        if orders.get("die"):
            self.die()
        if seconds := orders.get("freeze"):
            ctypes.PyDLL(None).sleep(seconds)
        time.sleep(orders.get("sleep", 0))
        if message.attempt <= orders.get("fail", 0):
            self._note("failed", message)
            raise RuntimeError("told to fail")
        self._note("done", message)


class Worker:
    """It is consuming when the constructor returns, unless a message has killed it already."""

    def __init__(self, ledger, in_process, **settings):
        self.name = os.urandom(4).hex()
        settings |= {"ledger": str(ledger.path), "name": self.name}
        self.process = self._application = None
        if in_process:
            self._application = _Application(**settings)
            self._application.die = self.kill
            self._application.start()
        else:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            print(json.dumps(settings), file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() or self.process.wait() == -signal.SIGKILL

    @property
    def alive(self):
        return self.process.poll() is None if self.process else not self._application.dead.is_set()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        else:
            self._application.dead.set()
            self._application.drop_dead()

    def terminate(self):
        """Stop it as a deployment does. Returns its exit status."""
        if self.process:
            self.process.terminate()
            return self.process.wait(60)
        self._application.mq.close()
        return 0

    def discard(self):
        self.kill()
        if self.process:
            self.process.stdin.close()
            self.process.stdout.close()
        else:
            self._application.discarded.set()
            self._application.mq.close(0)
            self._application.loops.close()


def _main():
    logging.getLogger("unimq").addFilter(lambda record: "told to fail" not in str(record.exc_info))
    application = _Application(**json.loads(input()))

    def announce_and_follow_the_test():
        eventually(lambda: callable(signal.getsignal(signal.SIGTERM)))
        print("ready", flush=True)
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=announce_and_follow_the_test, daemon=True).start()
    application.start()
    if isinstance(application.mq, unimq.Client):
        application.mq.run()
    else:
        application.mq.run_on_this_thread()


if __name__ == "__main__":
    _main()
