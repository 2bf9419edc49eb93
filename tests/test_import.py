import json
import re
from pathlib import Path

import pytest

import unimq

PROBE = """
import json, logging, os, signal, sys, threading

def logging_state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    changed = [
        (log.name, log.level, log.propagate, repr(log.handlers))
        for log in loggers
        if isinstance(log, logging.Logger) and log.name.partition(".")[0] in ("root", "unimq")
        and (log.level or log.handlers or not log.propagate)
    ]
    return changed, logging.lastResort, logging.getLoggerClass(), logging.root.manager.disable

def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if writes or event.startswith(("os.mkdir", "os.fork", "socket.", "subprocess.", "_thread.start")):
        effects.append(f"{event} {arguments}")

def hooks():
    return sys.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

effects, logging_before, hooks_before = [], logging_state(), hooks()
sys.addaudithook(audit)
__import__(sys.argv[1])
if sys.argv[2:]:
    sys.modules["unimq.adapter"].adapters()
print(json.dumps({
    "effects": effects,
    "threads": threading.active_count(),
    "logging changed": logging_state() != logging_before,
    "hooks changed": hooks() != hooks_before,
    "clients": sorted({"pika", "stomp", "redis", "lz4", "zstandard"} & set(sys.modules)),
}))
"""


@pytest.mark.parametrize("arguments", ["unimq", "unimq.cli", "unimq.testing", "unimq and its adapters"])
def test_importing_has_no_effect(python, arguments):
    # -B, because Python's own bytecode files would count as writes.
    result = python("-B", "-c", PROBE, *arguments.split())
    assert result.stderr == ""
    assert json.loads(result.stdout) == {
        "effects": [],
        "threads": 1,
        "logging changed": False,
        "hooks changed": False,
        "clients": [],
    }


def test_the_core_never_names_a_broker():
    broker = re.compile(rb"rabbit|active_?mq|rocket|amqp|stomp|pika", re.IGNORECASE)
    files = [
        path for path in Path(unimq.__file__).parent.rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]
    assert files
    assert [str(path) for path in files if broker.search(path.name.encode() + path.read_bytes())] == []
