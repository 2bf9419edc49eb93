"""compose/ as it is committed. These need an engine, so only scripts/test-containers collects them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import redis

import unimq

FILE = Path(__file__).parents[2] / "compose" / "compose.yaml"
URLS = dict(re.findall(r"^# (\w+): (\S+://\S+)$", FILE.read_text(), re.MULTILINE))
BROKERS = sorted(URLS.keys() - {"redis"})


@pytest.fixture
def compose():
    """Under a project name of its own, so that it cannot remove the volumes of a developer's stack."""
    has_plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    program = ["docker", "compose"] if has_plugin else [shutil.which("docker-compose")]
    project = f"unimq-test-{os.urandom(4).hex()}"

    def compose(*arguments):
        command = [*program, "--file", FILE, "--project-name", project, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    yield compose
    print(compose("logs", "--tail=30"))
    compose("down", "--volumes", "--timeout=0")


def test_every_service_has_a_health_check_and_loopback_ports(compose):
    services = json.loads(compose("config", "--format=json"))["services"]
    assert services.keys() >= URLS.keys() == {"rabbitmq", "activemq", "rocketmq", "redis"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_stack_comes_up_and_its_volumes_outlast_its_containers(compose):
    compose("up", "--wait")
    for broker in BROKERS:
        with unimq.connect(URLS[broker], dedup=URLS["redis"]) as client:
            client.queue("kept").publish(broker)
    store = redis.from_url(URLS["redis"])
    store.set("kept", "redis")
    assert store.config_get("appendonly", "maxmemory-policy") == {
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
    }

    compose("down")
    compose("up", "--wait")
    assert redis.from_url(URLS["redis"]).get("kept") == b"redis"
    for broker in BROKERS:
        with unimq.connect(URLS[broker], dedup=URLS["redis"]) as client:
            assert [message.text for message in client.queue("kept").receive(timeout=30)] == [broker]
