import os
from contextlib import ExitStack

import pytest

import unimq
from unimq.adapter import adapters, load
from unimq.testing import start
from unimq_contract.support import with_option
from unimq_contract.worker import Ledger, Worker


def pytest_configure(config):
    config.addinivalue_line("markers", "networked: needs a broker that is reached over a socket")
    config.addinivalue_line("markers", "restarts: kills or restarts the broker")


def pytest_generate_tests(metafunc):
    if "broker_name" in metafunc.fixturenames:
        networked = metafunc.definition.get_closest_marker("networked")
        names = [
            name
            for name, adapter in sorted(adapters().items())
            if not (networked and load(adapter.server, adapter.requirement).in_process)
        ]
        # Under pytest-xdist each broker's tests stay on one worker, so that its server starts once.
        metafunc.parametrize(
            "broker_name", [pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in names]
        )


@pytest.fixture(scope="session")
def servers():
    started = {}
    with ExitStack() as stack:
        yield lambda name: started.get(name) or started.setdefault(name, stack.enter_context(start(name)))


@pytest.fixture
def server(request, servers, broker_name):
    if request.node.get_closest_marker("restarts"):
        # A server of its own comes back sooner, having no other test's queues to recover.
        with start(broker_name) as own:
            yield own
    else:
        yield servers(broker_name)


@pytest.fixture
def redis_url(servers):
    return servers("redis").url


@pytest.fixture
def name():
    """A name that no other test uses."""
    return f"t{os.urandom(5).hex()}"


@pytest.fixture
def connect(server):
    """Opens clients that are closed after the test."""
    with ExitStack() as stack:

        def connect(url=None, **options):
            client = unimq.connect(url or server.url, **{"dedup": ""} | options)
            stack.callback(client.close, 10)
            return client

        yield connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def spawn(server, ledger):
    """Starts consumers that can be killed. Their leases are short, so that others soon take over."""
    with ExitStack() as stack:

        def spawn(source, url=None, dedup="", **options):
            url = url or with_option(server.url, "heartbeat=2")
            dedup = dedup and with_option(dedup, "lease=3")
            worker = Worker(ledger, server.in_process, url=url, dedup=dedup, source=source, **options)
            stack.callback(worker.discard)
            return worker

        yield spawn
