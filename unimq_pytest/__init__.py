"""The pytest plugin. Every project that installs unimq loads it, so it imports unimq only on demand."""

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from unimq import Client, aio
    from unimq.testing.target import Target
    from unimq_pytest.servers import Servers

#: Names the contract suite's entries in a report's `user_properties` and in a worker's output.
CONTRACT = "unimq_contract"
#: The contract tests that do not apply to a broker.
NOT_RUN = pytest.StashKey[list[dict[str, str]]]()
_SERVERS = pytest.StashKey["Servers"]()
_LOOP_SCOPES: tuple[Any, ...] = ("function", "class", "module", "package", "session")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("unimq").addoption
    brokers = "start this broker for the tests that need one: a name, or all (default: memory)"
    urls = "run those tests on a broker that is already running"
    dedup = "use this dedup store instead of starting a Redis"
    replicated = "start the brokers and Redis as several nodes that take over from each other"
    add("--unimq-broker", action="append", default=[], metavar="NAME", help=f"{brokers}. Repeatable")
    add("--unimq-url", action="append", default=[], metavar="URL", help=f"{urls}. Repeatable")
    add("--unimq-dedup-url", metavar="URL", help=dedup)
    add("--unimq-replicated", action="store_true", help=replicated)
    add("--unimq-results", metavar="FILE", help="merge the contract suite's results into this JSON file")
    parser.addini("unimq_brokers", brokers, type="args")
    parser.addini("unimq_urls", urls, type="args")
    parser.addini("unimq_dedup_url", dedup)
    parser.addini("unimq_replicated", replicated, type="bool")


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.hasplugin("asyncio"):
        # pytest-asyncio's strict mode runs only the fixtures that carry its own mark.
        import pytest_asyncio

        plugin = ModuleType("unimq_on_asyncio")
        vars(plugin)["client"] = pytest_asyncio.fixture(name="_unimq_on_asyncio")(_connecting())
        if _can_choose_a_loop():
            for scope in _LOOP_SCOPES:
                on_loop = pytest_asyncio.fixture(name=f"_unimq_on_{scope}_loop", loop_scope=scope)
                vars(plugin)[scope] = on_loop(_connecting())
        config.pluginmanager.register(plugin)
    if config.option.unimq_broker or config.option.unimq_url:
        from unimq_pytest.targets import chosen

        chosen(config)  # so that a typing mistake is reported once, and not for every test


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "unimq_target" in metafunc.fixturenames:
        from unimq_pytest.targets import chosen

        targets = chosen(metafunc.config)
        metafunc.parametrize("unimq_target", targets, ids=[t.label for t in targets], indirect=True)


def shared_servers(config: pytest.Config) -> "Servers":
    if _SERVERS not in config.stash:
        from unimq_pytest.servers import Servers

        controller = getattr(config, "workerinput", {}).get("unimq_servers")
        config.stash[_SERVERS] = Servers(lambda name: replicates(config, name), controller)
        config.add_cleanup(config.stash[_SERVERS].close)
    return config.stash[_SERVERS]


def replicates(config: pytest.Config, server: str) -> bool:
    from unimq.testing.runtime import is_in_process

    asked = config.option.unimq_replicated or config.getini("unimq_replicated")
    return bool(asked) and not is_in_process(server)


def given_dedup_url(config: pytest.Config) -> str:
    return str(config.option.unimq_dedup_url or config.getini("unimq_dedup_url"))


def _given_urls(config: pytest.Config) -> list[str]:
    return [*config.option.unimq_url, *config.getini("unimq_urls")]


@pytest.fixture
def unimq_target(request: pytest.FixtureRequest) -> "Target":
    """The broker of this run of the test. Its `broker` is the adapter's name."""
    if not hasattr(request, "param"):
        pytest.fail("name unimq's fixture as an argument, so that the test can run once per broker", False)
    target: Target = request.param
    return target


@pytest.fixture
def unimq_url(request: pytest.FixtureRequest, unimq_target: "Target") -> Iterator[str]:
    """The broker's URL, with a prefix of this test's own. What is made under it is removed afterwards."""
    from unimq.testing.cleanup import cleaning_up
    from unimq.testing.inbox import watching_handlers
    from unimq_pytest.targets import isolate

    url, prefix = isolate(unimq_target.url or shared_servers(request.config).url(unimq_target.broker))
    throwaway = not unimq_target.url
    with watching_handlers(), cleaning_up(url, lambda name: name.startswith(prefix), throwaway=throwaway):
        yield url


@pytest.fixture
def unimq_dedup_url(request: pytest.FixtureRequest, unimq_target: "Target") -> str:
    """The dedup store's URL. Tests can share it, because an ID is remembered per queue or group."""
    if given := given_dedup_url(request.config):
        return given
    return "memory://pytest" if unimq_target.in_process else shared_servers(request.config).url("redis")


@pytest.fixture
def unimq_env(unimq_url: str, unimq_dedup_url: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """Sets UNIMQ_URL and UNIMQ_DEDUP_URL, so that `unimq.connect()` lands in this test's namespace."""
    monkeypatch.setenv("UNIMQ_URL", unimq_url)
    monkeypatch.setenv("UNIMQ_DEDUP_URL", unimq_dedup_url)


@pytest.fixture
def mq(unimq_env: None, unimq_url: str, unimq_dedup_url: str) -> Iterator["Client"]:
    """A client with dedup on and names of its own. The test runs once per chosen broker."""
    import unimq

    with unimq.connect(unimq_url, dedup=unimq_dedup_url) as client:
        yield client


def _connecting() -> Callable[[str, str], AsyncIterator["aio.Client"]]:
    """A new function for each fixture, because pytest-asyncio notes a fixture's loop on its function."""

    async def connected(unimq_url: str, unimq_dedup_url: str) -> AsyncIterator["aio.Client"]:
        from unimq import aio

        async with aio.connect(unimq_url, dedup=unimq_dedup_url) as client:
            yield client

    return connected


_unimq_on_anyio = pytest.fixture(name="_unimq_on_anyio")(_connecting())


def _can_choose_a_loop() -> bool:
    """pytest-asyncio's fixtures can from 0.24 on."""
    import pytest_asyncio

    return "loop_scope" in inspect.signature(pytest_asyncio.fixture).parameters


def _fixture_on_the_tests_loop(request: pytest.FixtureRequest) -> str:
    marker = request.node.get_closest_marker("asyncio")
    if not (marker and _can_choose_a_loop()):
        return "_unimq_on_asyncio"
    scope = marker.kwargs.get("loop_scope") or marker.kwargs.get("scope")
    # The setting is unknown before 0.26.
    with suppress(ValueError):
        scope = scope or request.config.getini("asyncio_default_test_loop_scope")
    return f"_unimq_on_{scope or 'function'}_loop"


@pytest.fixture
def aio_mq(request: pytest.FixtureRequest, unimq_env: None) -> "aio.Client":
    """Like `mq`, for an async test under pytest-asyncio or anyio."""
    on_anyio = "anyio_backend" in request.fixturenames
    if not (on_anyio or request.config.pluginmanager.hasplugin("asyncio")):
        pytest.fail("aio_mq needs an event loop: install pytest-asyncio, or mark the test for anyio", False)
    name = "_unimq_on_anyio" if on_anyio else _fixture_on_the_tests_loop(request)
    client: aio.Client = request.getfixturevalue(name)
    return client


# The older kind of wrapper, because projects that only have unimq installed may be on pytest 7.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if urls := list(filter(None, [*_given_urls(item.config), given_dedup_url(item.config)])):
        from unimq.diagnostics import mask_passwords

        # pytest shows arguments and local variables.
        report = outcome.get_result()
        if report.failed and (masked := mask_passwords(text := str(report.longrepr), urls)) != text:
            report.longrepr = masked
        report.sections = [(title, mask_passwords(text, urls)) for title, text in report.sections]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Under pytest-xdist the controller starts the servers, so that its local workers share them."""
    config = node.config
    chosen = config.option.unimq_broker or config.getini("unimq_brokers") or _given_urls(config)
    if chosen and node.gateway.spec.popen:
        channel = node.workerinput["unimq_servers"] = node.gateway.newchannel()
        shared = shared_servers(config)
        channel.setcallback(lambda name: channel.send((name, shared.outcome(name))))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if not_run := getattr(node, "workeroutput", {}).get(CONTRACT):
        node.config.stash[NOT_RUN] = not_run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """It is here because pytest-xdist's controller never loads the conftest of a `--pyargs` package."""
    reports = [
        report
        for group in terminalreporter.stats.values()
        for report in group
        if isinstance(report, pytest.TestReport) and any(p[0] == CONTRACT for p in report.user_properties)
    ]
    not_run = config.stash.get(NOT_RUN, [])
    if (reports or not_run) and not hasattr(config, "workerinput") and not config.option.collectonly:
        from unimq_contract.results import summarize  # type: ignore[import-untyped]

        summarize(terminalreporter, reports, not_run, config.option.unimq_results)
