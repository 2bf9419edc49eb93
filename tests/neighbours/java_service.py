"""A Java program that uses a broker's official client, driven over its standard input."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from unimq.testing import maven
from unimq.testing.cache import cached

HERE = Path(__file__).parent
GSON = "com.google.code.gson:gson:2.11.0"


class Seen(NamedTuple):
    body: bytes
    id: str = ""
    key: str = ""
    headers: dict[str, str] | None = None
    #: The content type on RabbitMQ, the JMS class on ActiveMQ, and the master on RocketMQ.
    detail: str = ""


class JavaService:
    """Neighbour.java lists the fields of a request."""

    def __init__(self, process, log):
        self._process, self._log = process, log

    def declare(self, **fields):
        self._ask("declare", fields)

    def send(self, body, **fields):
        self._ask("send", fields | {"body": (body.encode() if isinstance(body, str) else body).hex()})

    def read(self, **fields):
        answer = self._ask("read", fields)
        return [Seen(**each | {"body": bytes.fromhex(each["body"])}) for each in answer["seen"]]

    def _ask(self, action, fields):
        print(json.dumps(fields | {"action": action}), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise AssertionError(f"Java ended: {self._log.read_text()}")
        if "error" in (answer := json.loads(line)):
            raise AssertionError(f"Java could not {action}: {answer['error'][:2000]}")
        return answer


@contextmanager
def run_java(name, client, address, folder):
    jars = maven.classpath(client, GSON)
    sources = [HERE / "Neighbour.java", HERE / f"{name}.java"]
    classes = cached(
        "neighbour",
        jars + "".join(source.read_text("utf-8") for source in sources),
        lambda _: ["javac", "--release=17", "-encoding", "UTF-8", "-cp", jars, "-d", "output", *sources],
    )
    command = [
        *("java", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
        # RocketMQ's client writes its logs under the home folder.
        *(f"-Duser.home={folder}", f"-Djava.io.tmpdir={folder}"),
        *("-cp", f"{classes}{os.pathsep}{jars}", "Neighbour", name, address),
    ]
    log, pipe = folder / "java.log", subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, cwd=folder, stdin=pipe, stdout=pipe, stderr=errors, encoding="utf-8"
        ) as jvm,
    ):
        try:
            yield JavaService(jvm, log)
        finally:
            jvm.kill()
