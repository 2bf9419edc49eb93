"""Replicated servers in the docker runtime. Only scripts/test-containers collects these."""

from contextlib import closing, suppress

import pytest
from testcontainers.core.docker_client import DockerClient

import unimq
from unimq.testing import eventually, start

BROKERS = [("activemq", True), ("rabbitmq", True), ("rocketmq", True)]
TO_ELECT = 120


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
