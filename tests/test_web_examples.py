"""The web examples, under their real servers."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import unimq
from unimq.testing import Inbox, eventually, start

WEB = Path(__file__).parent.parent / "examples" / "web"


@contextmanager
def serve(url, command):
    """Gives a function that makes a request. The server must end cleanly on SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        environment = os.environ | {"UNIMQ_URL": url, "UNIMQ_DEDUP_URL": ""}
        arguments = [sys.executable, "-m", *command.format(fd=fd).split()]
        process = subprocess.Popen(arguments, cwd=WEB, env=environment, pass_fds=[fd], stderr=subprocess.PIPE)

    def call(path, body=None):
        data = body and json.dumps(body).encode()
        request = Request(address + path, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return response.read().decode()

    try:
        yield call
    finally:
        process.terminate()
        log = process.communicate(timeout=60)[1].decode()
    assert "Traceback" not in log and "shut" in log.lower(), log


def test_fastapi_service_publishes_and_consumes_within_its_lifespan():
    order = {"id": "o-1", "total": "19.90"}
    with serve("memory://web", "uvicorn fastapi_service:app --fd {fd}") as call:
        assert call("/ready") == "null"
        assert call("/orders", order) == '"o-1"'
        assert eventually(lambda: json.loads(call("/invoices"))) == [order]


def test_every_gunicorn_worker_publishes_through_a_client_made_before_the_fork():
    command = "gunicorn --workers 3 --preload --no-control-socket --bind fd://{fd} flask_app:app"
    with (
        start("activemq") as server,
        unimq.connect(server.url, dedup="") as mq,
        serve(server.url, command) as call,
        ThreadPoolExecutor(12) as pool,
    ):
        mq.queue("jobs").consume(inbox := Inbox())
        ids = []

        def every_worker_has_published():
            ids.extend(pool.map(lambda n: call("/jobs", {"n": n}), range(24)))
            return len({message.headers["worker"] for message in inbox.wait(len(ids))}) == 3

        eventually(every_worker_has_published)
        assert sorted(message.id for message in inbox.messages) == sorted(ids)
