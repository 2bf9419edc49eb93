"""The docker runtime. These need an engine, so only scripts/test-containers collects them."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import redis
from testcontainers.core.docker_client import DockerClient

import unimq
from unimq.testing import LocalServer, eventually, redis_container, start
from unimq.testing.containers import DockerServer

OWNER = """
import os, signal, sys
from unimq.testing import start

server = start("redis", runtime="docker")
os.waitpid(os.fork() or sys.exit(server.stop()), 0)
print(server.url, server.containers["redis"].id, os.fork() or signal.pause(), flush=True)
signal.pause()
"""


@pytest.fixture
def engine():
    with closing(DockerClient().client) as client:
        yield client


def exists(engine, container_id):
    return bool(engine.containers.list(all=True, filters={"id": container_id}))


def change_redis(monkeypatch, **changes):
    def containers(ports, settings):
        return [replace(each, **changes) for each in redis_container.containers(ports, settings)]

    monkeypatch.setattr(redis_container, "recipe", replace(redis_container.recipe, containers=containers))


@pytest.mark.parametrize("name", ["rabbitmq", "activemq", "rocketmq"])
def test_broker_is_on_loopback_and_keeps_address_and_data_through_a_kill(name):
    with start(name, runtime="docker") as server:
        for container in server.containers.values():
            bindings = [each for port in container.ports.values() for each in port or ()]
            assert all(binding["HostIp"] == "127.0.0.1" for binding in bindings)
        assert server.memory() > 0 < server.launched_at
        url = server.url
        with unimq.connect(url, dedup="") as client:
            client.queue("kept").publish("before")
        server.kill()
        with pytest.raises(unimq.Unavailable), unimq.connect(url, dedup="", timeout=1) as client:
            client.queue("kept").publish("while it is down")
        server.restart()
        with unimq.connect(url, dedup="") as client:
            assert [message.text for message in client.queue("kept").receive(timeout=30)] == ["before"]


def test_kill_is_abrupt_and_restart_is_clean_even_when_frozen():
    with start("redis", runtime="docker") as server:
        client = redis.from_url(server.url)
        client.set("saved at shutdown", 1)
        server.freeze()
        server.restart()
        redis.from_url(server.url).set("never saved", 1)
        server.freeze()
        server.kill()
        server.kill()
        server.restart()
        assert redis.from_url(server.url).keys() == [b"saved at shutdown"]
    with pytest.raises(unimq.Closed):
        server.restart()


def test_frozen_server_answers_only_after_thaw():
    with start("redis", runtime="docker") as server:
        connection = redis.Connection(host="127.0.0.1", port=server.port)
        connection.connect()
        server.freeze()
        connection.send_command("PING")
        assert not connection.can_read(timeout=0.3)
        server.thaw()
        assert connection.read_response() == b"PONG"
        connection.disconnect()


def test_two_servers_share_nothing_and_stop_leaves_nothing(engine):
    children = set(psutil.Process().children())
    with (
        start("redis", runtime="docker") as one,
        start("redis", runtime="docker", settings={"appendonly": True}) as two,
    ):
        assert redis.from_url(one.url).config_get("appendonly") == {"appendonly": "no"}
        assert redis.from_url(two.url).config_get("appendonly") == {"appendonly": "yes"}
        container = one.containers["redis"]
        (volume,) = (mount["Name"] for mount in container.attrs["Mounts"])
        one.freeze()
        one.stop()
        assert not exists(engine, container.id)
        assert volume not in [each.name for each in engine.volumes.list()]
        assert redis.from_url(two.url).ping()
    assert set(psutil.Process().children()) <= children


def test_container_outlives_a_forked_child_but_not_its_killed_owner(engine):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True) as owner:
        url, container_id, child = owner.stdout.readline().split()
        try:
            assert redis.from_url(url).ping()
            owner.kill()
            eventually(lambda: not exists(engine, container_id))
        finally:
            owner.kill()
            os.kill(int(child), signal.SIGKILL)


@pytest.mark.parametrize("name", ["redis", "activemq"])
def test_failed_start_shows_the_log(name):
    with pytest.raises(unimq.Unavailable, match=r"(?s)The end of .*noSuchSetting"):
        start(name, runtime="docker", settings={"noSuchSetting": 1})


def test_bad_image_is_named(monkeypatch):
    monkeypatch.setenv("UNIMQ_REDIS_IMAGE", "Not An Image")
    with pytest.raises(unimq.Unavailable, match="Not An Image"):
        start("redis", runtime="docker")


def test_image_of_another_server_is_not_taken_for_activemq(monkeypatch):
    monkeypatch.setenv(
        "UNIMQ_ACTIVEMQ_IMAGE", os.environ.get("UNIMQ_REDIS_IMAGE", redis_container.recipe.image)
    )
    with pytest.raises(unimq.Unavailable, match="no image of ActiveMQ Classic"):
        start("activemq", runtime="docker")


def test_image_without_the_program_for_its_health_check_fails_at_once(monkeypatch):
    change_redis(monkeypatch, health=["no-such-shell"])
    with pytest.raises(unimq.ConfigError, match="has no no-such-shell"):
        start("redis", runtime="docker")


def test_restart_reports_a_server_that_ignores_sigterm(monkeypatch):
    change_redis(monkeypatch, command=["sh", "-c", f"redis-server {redis_container.CONFIG}; exit"])
    monkeypatch.setattr("unimq.testing.docker_node.SHUTDOWN_TIMEOUT", 1)
    with start("redis", runtime="docker") as server:
        with pytest.raises(unimq.Unavailable, match="1 s after SIGTERM"):
            server.restart()
        server.restart()
        assert redis.from_url(server.url).ping()


def test_docker_is_the_default_unless_an_option_needs_local(monkeypatch):
    monkeypatch.delenv("UNIMQ_RUNTIME")
    with start("redis") as plain, start("redis", credentials=("me", "secret")) as guarded:
        assert isinstance(plain, DockerServer)
        assert isinstance(guarded, LocalServer)


def test_engine_whose_loopback_is_not_ours_is_refused(python):
    code = "from unimq.testing import start; start('redis', runtime='docker')"
    assert "out of reach" in python("-c", code, TESTCONTAINERS_CONNECTION_MODE="bridge_ip").stderr
