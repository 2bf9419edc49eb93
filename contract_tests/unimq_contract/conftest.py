"""The suite's fixtures. The options that choose its brokers belong to the plugin, `unimq_pytest`."""

import random
import string
from contextlib import ExitStack
from dataclasses import dataclass, field

import pytest

import unimq
from unimq.admin import parse_path
from unimq.testing import start
from unimq.testing.cleanup import cleaning_up
from unimq.testing.inbox import watching_handlers
from unimq_contract import results
from unimq_contract.applicability import MARKERS, why_not
from unimq_contract.blocking import connecting
from unimq_contract.relay import Relay
from unimq_contract.support import with_option
from unimq_contract.worker import Ledger, Worker
from unimq_pytest import CONTRACT, NOT_RUN, given_dedup_url, replicates, shared_servers

_TARGET = pytest.StashKey()


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """Every test that has a broker runs through both clients, unless it says otherwise."""
    if "server" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_through")
        metafunc.parametrize("interface", only.args if only else ("threads", "asyncio"))


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and (target := item.callspec.params.get("unimq_target")):
        item.stash[_TARGET] = target
        item.user_properties.append((CONTRACT, results.identify(item, target)))
        if item.config.pluginmanager.hasplugin("xdist"):
            # With `--dist loadgroup` a broker serves one test at a time, which keeps timings honest.
            item.add_marker(pytest.mark.xdist_group(target.label))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    reasons = {item: why_not(item, item.stash[_TARGET]) for item in items if _TARGET in item.stash}
    items[:] = [item for item in items if not reasons.get(item)]
    config.stash[NOT_RUN] = [
        results.identify(item, item.stash[_TARGET]) | {"outcome": results.NOT_RUN, "note": reason}
        for item, reason in reasons.items()
        if reason
    ]
    if hasattr(config, "workeroutput"):
        config.workeroutput[CONTRACT] = config.stash[NOT_RUN]


@dataclass
class SharedServer:
    """Others use it too, so it has no `kill` or `restart`."""

    url: str = field(repr=False)
    in_process: bool
    #: To be told of what another process declares.
    note: object = field(repr=False)


@pytest.fixture
def server(request, unimq_target, interface, name):
    target = unimq_target
    if target.prefix:
        pytest.fail("the suite tests names as the broker sees them: leave prefix out of the URL", False)
    with watching_handlers():
        if request.node.get_closest_marker("restarts"):
            # A server of its own comes back sooner, having no other test's queues to recover.
            replicated = request.node.get_closest_marker("replicated") or replicates(
                request.config, target.broker
            )
            with start(target.broker, replicated=bool(replicated)) as own:
                yield own
        elif target.url:
            with cleaning_up(target.url, lambda declared: name in declared) as note:
                yield SharedServer(target.url, target.in_process, note)
        else:
            yield SharedServer(shared_servers(request.config).url(target.broker), target.in_process, None)


@pytest.fixture
def redis_url(request):
    return given_dedup_url(request.config) or shared_servers(request.config).url("redis")


@pytest.fixture
def name():
    """A name that no other test uses. Only what has it in its name is cleaned up."""
    return "unimq" + "".join(random.SystemRandom().choices(string.ascii_lowercase + string.digits, k=6))


@pytest.fixture
def unsupported(request, name):
    """Call it with the `unimq.Unsupported` that a test accepts, so that the table does not say "pass"."""

    def unsupported(error):
        assert isinstance(error, unimq.Unsupported)
        if results.UNSUPPORTED not in dict(request.node.user_properties):
            request.node.user_properties.append((results.UNSUPPORTED, str(error).replace(name, "NAME")))

    return unsupported


@pytest.fixture
def relay(request, server):
    """A way to the broker that the test can cut or freeze."""
    assert request.node.get_closest_marker("relay"), "a test that takes this fixture must be marked `relay`"
    with Relay(with_option(server.url, "heartbeat=1")) as relay:
        yield relay


@pytest.fixture
def connect(server, interface):
    """Opens clients that are closed after the test."""
    with connecting(interface) as open_client, ExitStack() as stack:

        def connect(url=None, **options):
            client = open_client(url or server.url, **{"dedup": ""} | options)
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
def declared_elsewhere(server):
    """Call it with each "queue" or "topic/group" that a child process declares, to have that cleaned up."""

    def declared_elsewhere(path, ordered=False):
        if note := getattr(server, "note", None):
            note(parse_path(path, "")._replace(never_declare=False, ordered=ordered))

    return declared_elsewhere


@pytest.fixture
def spawn(server, interface, ledger, declared_elsewhere):
    """Starts consumers that can be killed. Their leases are short, so that others soon take over."""
    with ExitStack() as stack:

        def spawn(source, url=None, dedup="", **options):
            url = url or with_option(server.url, "heartbeat=2")
            dedup = dedup and with_option(dedup, "lease=3")
            declared_elsewhere(source, options.get("ordered", False))
            options |= {"interface": interface, "url": url, "dedup": dedup, "source": source}
            worker = Worker(ledger, server.in_process, **options)
            stack.callback(worker.discard)
            return worker

        yield spawn
