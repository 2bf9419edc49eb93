"""`unimq up`."""

import json
import shlex
import signal
from contextlib import ExitStack
from queue import SimpleQueue

from unimq import ConfigError
from unimq.admin import on_stop_signals
from unimq.cli.output import logs_shown, note, show
from unimq.testing import LocalServer, Options, start
from unimq.testing.runtime import choose, is_in_process, variable


def run(choices: list[str], replicated: bool, as_json: bool) -> None:
    """A choice is a name, or NAME=FORM for another way to replicate than the server's usual one."""
    forms = {name: form or replicated for name, _, form in (choice.partition("=") for choice in choices)}
    # A mistake in the last name must not wait for the first server's start.
    for name, form in forms.items():
        if is_in_process(name):
            raise ConfigError(f"{name} lives inside one process, so there is no server to start")
        choose(name, Options(replicated=form), None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with logs_shown(), ExitStack() as servers:
        urls = {}
        for name, form in forms.items():
            note(f"Starting {name}...")
            server = servers.enter_context(start(name, replicated=form))
            urls[name] = server.url
            if form and isinstance(server, LocalServer):
                note(f"Its nodes are the processes {', '.join(map(str, server.pids))}. The first one leads.")
        stop: SimpleQueue[None] = SimpleQueue()
        with on_stop_signals(lambda: stop.put(None)):
            if as_json:
                show(json.dumps(variables(urls)))
            else:
                for name, url in variables(urls).items():
                    show(f"export {name}={shlex.quote(url)}")
            note("Ready. Ctrl-C stops the servers and removes their data.")
            stop.get()
        note("Stopping...")


def variables(urls: dict[str, str]) -> dict[str, str]:
    brokers = [name for name in urls if name != "redis"]
    result = {"UNIMQ_URL": urls[brokers[0]]} if brokers else {}
    if "redis" in urls:
        result["UNIMQ_DEDUP_URL"] = urls["redis"]
    if len(brokers) > 1:
        result |= {variable(name, "URL"): urls[name] for name in brokers}
    return result
