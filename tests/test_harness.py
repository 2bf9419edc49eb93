"""`unimq.testing.start` with the real servers."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import redis
import trustme

import unimq
from unimq.testing import Tls, maven, ports, start
from unimq.testing.cache import cached

SERVERS = ["redis", "rabbitmq", "activemq", "rocketmq"]

# Starts a server, then runs each line of its input and answers it.
OWNER = """
import os, signal, sys
from unimq.testing import start

signal.signal(signal.SIGINT, lambda *_: None)
server = start(sys.argv[1])
print(server.url, flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Owner:
    """Another process that has started a server, with a temporary folder of its own."""

    def __init__(self, name, temp):
        self.process = subprocess.Popen(
            [sys.executable, "-c", OWNER, name],
            env={**os.environ, "TMPDIR": str(temp)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, "the server did not start"
        self.descendants = psutil.Process(self.process.pid).children(recursive=True)

    def run(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def close(self):
        self.process.kill()
        self.process.communicate()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening_addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from (each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


@contextmanager
def leaves_no_process():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache instead of the user's."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "unimq"


@pytest.mark.parametrize("name", SERVERS)
def test_server_listens_on_loopback_only_and_stop_leaves_nothing(name, tmp_path):
    with closing(Owner(name, tmp_path)) as owner:
        addresses = list(listening_addresses(owner.descendants))
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert list(tmp_path.iterdir())

        assert owner.run("server.stop(), server.stop(), server.pids") == "(None, None, [])"
        assert not list(tmp_path.iterdir())
        wait_until(lambda: not any(map(is_alive, owner.descendants)))


@pytest.mark.parametrize("name", SERVERS)
def test_killed_owner_leaves_nothing_even_while_its_forked_child_lives(name, tmp_path):
    with closing(Owner(name, tmp_path)) as owner:
        child = psutil.Process(int(owner.run("os.fork() or signal.pause()")))
        try:
            owner.process.kill()
            wait_until(lambda: not any(map(is_alive, owner.descendants)))
            assert not list(tmp_path.iterdir())
        finally:
            child.kill()


def test_forked_child_that_stops_the_server_and_exits_leaves_it_running(tmp_path):
    with closing(Owner("redis", tmp_path)) as owner:
        owner.run("os.waitpid(os.fork() or sys.exit(server.stop()), 0)")
        assert redis.from_url(owner.url).ping()
        assert list(tmp_path.iterdir())


def test_ctrl_c_does_not_reach_the_server(tmp_path):
    with closing(Owner("redis", tmp_path)) as owner:
        os.killpg(owner.process.pid, signal.SIGINT)
        assert all(os.getpgid(process.pid) != owner.process.pid for process in owner.descendants)
        assert redis.from_url(owner.url).ping()


def test_server_outlives_the_thread_that_started_it_and_shares_no_port():
    with ThreadPoolExecutor(4) as pool:
        servers = list(pool.map(start, ["redis"] * 4))
    with ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        assert len({server.url for server in servers}) == 4
        assert all(redis.from_url(server.url).ping() for server in servers)


def test_kill_is_abrupt_and_restart_is_clean_at_the_same_address():
    with start("redis") as server:
        url = server.url
        redis.from_url(url).set("saved at shutdown", 1)
        server.freeze()
        server.restart()
        redis.from_url(url).set("never saved", 1)
        server.kill()
        assert server.pids == []
        server.restart()
        assert redis.from_url(url).keys() == [b"saved at shutdown"]
    with pytest.raises(unimq.Closed):
        server.restart()


def test_frozen_server_answers_only_after_thaw():
    with start("redis") as server:
        process = psutil.Process(server.pids[0])
        server.freeze()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        server.thaw()
        assert redis.from_url(server.url).ping()


def test_port_of_a_killed_server_is_not_given_to_another(monkeypatch):
    with start("redis") as server, ExitStack() as locks:
        server.kill()
        monkeypatch.setattr(ports, "_candidates", lambda: range(server.port, server.port + 2))
        with pytest.raises(unimq.Unavailable, match="no free port"):
            ports.reserve(1, locks)


def test_credentials_tls_and_settings_reach_the_server(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("localhost", "127.0.0.1")
    tls = Tls(tmp_path / "the #ca", tmp_path / "cert", tmp_path / "key")
    authority.cert_pem.write_to_path(tls.cafile)
    certificate.cert_chain_pems[0].write_to_path(tls.certfile)
    certificate.private_key_pem.write_to_path(tls.keyfile)
    files = {"ssl_ca_certs": tls.cafile, "ssl_certfile": tls.certfile, "ssl_keyfile": tls.keyfile}
    credentials = ('us@"r', "p w#\"'\\:/@\n漢")

    with start(
        "redis", credentials=credentials, tls=tls, settings={"appendonly": True, "save": ""}
    ) as server:
        address, query = server.url.split("?")
        assert query.startswith(f"cafile={tmp_path}/the%20%23ca&")
        client = redis.from_url(address, **files)
        assert client.config_get("appendonly", "save") == {"appendonly": "yes", "save": ""}
        with pytest.raises(redis.AuthenticationError):
            redis.from_url(f"rediss://127.0.0.1:{server.port}", **files).ping()
        assert "漢" not in repr(server.options)


@pytest.mark.parametrize("name", SERVERS)
def test_failed_start_shows_the_log_and_leaves_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with leaves_no_process(), pytest.raises(unimq.Unavailable, match=r"(?s)The end of .*noSuchSetting"):
        start(name, settings={"noSuchSetting": 1})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "present", "package"),
    [
        ("redis", [], "redis-server"),
        ("rabbitmq", [], "rabbitmq-server"),
        ("activemq", [], "default-jdk-headless"),
        ("rocketmq", ["java"], "maven"),
    ],
)
def test_missing_program_names_its_install_command(name, present, package, tmp_path, cache, monkeypatch):
    for program in present:
        (tmp_path / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path))
    with leaves_no_process(), pytest.raises(unimq.ConfigError, match=f"apt-get install {package}$"):
        start(name)


def test_bad_arguments_are_config_errors(tmp_path, monkeypatch):
    with pytest.raises(unimq.ConfigError, match=r"activemq, memory, rabbitmq, redis, rocketmq"):
        start("kafka")
    with pytest.raises(unimq.ConfigError, match="line break"):
        start("redis", settings={"save": '""\nappendonly yes'})
    with pytest.raises(unimq.ConfigError, match="cafile"):
        start("redis", tls=Tls(*[tmp_path / "absent"] * 3))
    with pytest.raises(unimq.ConfigError, match="group:artifact:version"):
        maven.classpath("org.slf4j:slf4j-api")
    with pytest.raises(unimq.ConfigError, match="unknown runtime"):
        start("redis", runtime="cloud")
    monkeypatch.setenv("UNIMQ_RUNTIME", "cloud")
    with pytest.raises(unimq.ConfigError, match="UNIMQ_RUNTIME"):
        start("redis")


def test_cache_builds_once_for_concurrent_users_and_keeps_no_broken_build(cache, tmp_path):
    def build(script):
        return cached("example", "inputs", lambda folder: ["sh", "-c", script, tmp_path / "runs"])

    with pytest.raises(unimq.Unavailable, match="cut off"):
        build("mkdir output; echo cut off; exit 1")
    with ThreadPoolExecutor(4) as pool:
        (entry,) = set(pool.map(build, ['mkdir output; echo run >>"$0"'] * 4))
    assert (tmp_path / "runs").read_text() == "run\n"
    assert set(filter(Path.is_dir, cache.iterdir())) == {entry}
