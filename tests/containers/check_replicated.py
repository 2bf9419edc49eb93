"""Replicated servers in containers. They need an engine: give this file to scripts/test-containers."""

import re
from contextlib import closing, suppress
from pathlib import Path

import pytest
from testcontainers.core.docker_client import DockerClient

import unimq
from unimq.dedup import open_store
from unimq.testing import eventually, start

BROKERS = [("activemq", True), ("rabbitmq", True), ("rocketmq", True)]
REPLICATED = Path(__file__).parents[2] / "compose" / "replicated" / "compose.yaml"
TO_ELECT = 120
KEYS = [b"uq:%d" % number for number in range(60)]


def leader(server, besides=None):
    def ask():
        with suppress(unimq.Unavailable):
            return (node := server.leader()) is not besides and node

    return eventually(ask, timeout=TO_ELECT)


def keep(url, text):
    with unimq.connect(url, dedup="", timeout=60) as client:
        client.queue("kept").publish(text)


def kept(url, count):
    texts = set()
    with unimq.connect(url, dedup="", timeout=60) as client:

        def take():
            for message in client.queue("kept").receive(count, timeout=1):
                texts.add(message.text)
                message.ack()
            return len(texts) >= count

        eventually(take, timeout=TO_ELECT)
    return texts


@pytest.mark.parametrize(("name", "form"), BROKERS)
def test_another_node_takes_over_from_a_killed_leader_which_then_comes_back(name, form):
    with closing(DockerClient().client) as engine:
        with start(name, runtime="docker", replicated=form) as server:
            containers = list(server.containers.values())
            assert {
                each["HostIp"] for it in containers for port in it.ports.values() for each in port or ()
            } == {"127.0.0.1"}
            assert server.leader() is server.nodes[0]
            keep(server.url, "before")
            (first := leader(server)).kill()
            leader(server, besides=first)
            keep(server.url, "without it")
            first.restart()
            assert kept(server.url, 2) == {"before", "without it"}
            volumes = {mount["Name"] for each in containers for mount in each.attrs["Mounts"]}
        assert not volumes & {each.name for each in engine.volumes.list()}


def url_of(profile):
    [url] = re.findall(rf"^# {profile}: (\S+)$", REPLICATED.read_text(), re.MULTILINE)
    return url


@pytest.mark.parametrize("name", [name for name, _ in BROKERS])
def test_replicated_broker_in_compose_outlives_its_first_node(compose_of, name):
    compose = compose_of("--file", REPLICATED, "--profile", name)
    compose("up", "--wait")
    keep(url_of(name), "before")
    compose("kill", f"{name}-1")

    def is_back():
        with suppress(unimq.Unavailable):
            keep(url_of(name), "without it")
            return True

    eventually(is_back, timeout=TO_ELECT)
    assert kept(url_of(name), 2) == {"before", "without it"}


def marks(store):
    with suppress(unimq.Unavailable):
        return store.marks(KEYS)


@pytest.mark.parametrize("form", [True, "cluster"])
def test_redis_keeps_its_marks_while_one_leader_after_another_is_killed(form):
    with (
        start("redis", runtime="docker", replicated=form) as server,
        closing(open_store(server.url, 2)) as store,
    ):
        assert server.leader() is server.nodes[0]
        for key in KEYS:
            store.remember(key, 7, 600)
        for _ in range(2):
            (old := leader(server)).kill()
            leader(server, besides=old)
            assert eventually(lambda: marks(store)) == [7] * len(KEYS)
            old.restart()
        server.restart()
        with closing(open_store(server.url, 2)) as other:
            assert eventually(lambda: marks(other)) == [7] * len(KEYS)


@pytest.mark.parametrize("profile", ["redis", "redis-cluster"])
def test_replicated_redis_in_compose_keeps_its_marks_over_down_and_up(compose_of, profile):
    compose = compose_of("--file", REPLICATED, "--profile", profile)
    url = url_of(profile)
    compose("up", "--wait")
    with closing(open_store(url, 2)) as store:
        eventually(lambda: marks(store))
        for key in KEYS:
            store.remember(key, 7, 600)
        eventually(lambda: {finding.status for finding in store.checks()} == {"ok"}, timeout=TO_ELECT)
    compose("down")
    compose("up", "--wait")
    with closing(open_store(url, 2)) as store:
        assert eventually(lambda: marks(store)) == [7] * len(KEYS)
