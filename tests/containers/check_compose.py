"""compose/ as it is committed. These need an engine, so only scripts/test-containers collects them."""

import json
import re
import signal
from contextlib import closing
from pathlib import Path

import pytest
import redis
from docker.errors import NotFound
from testcontainers.core.docker_client import DockerClient

import unimq
from unimq.port import steady_time
from unimq_activemq.container import DATA

FILE = Path(__file__).parents[2] / "compose" / "compose.yaml"
URLS = dict(re.findall(r"^# (\w+): (\S+://\S+)$", FILE.read_text(), re.MULTILINE))
BROKERS = sorted(URLS.keys() - {"redis"})
# Java reports the signal even after an orderly stop.
ORDERLY_STATUS = {"rabbitmq": 0, "redis": 0} | dict.fromkeys(
    ("activemq", "rocketmq", "rocketmq-namesrv"), 128 + signal.SIGTERM
)


@pytest.fixture
def compose(compose_of):
    return compose_of("--file", FILE)


@pytest.fixture
def services(compose):
    """Gives the Docker SDK's object for each running container, by its service."""

    def services():
        containers = [engine.containers.get(each) for each in compose("ps", "--quiet").split()]
        return {each.labels["com.docker.compose.service"]: each for each in containers}

    with closing(DockerClient().client) as engine:
        yield services


def archive(container, path):
    try:
        return b"".join(container.get_archive(path)[0])
    except NotFound:
        return b""


def open_stores(containers):
    """A shell that leaves Java to be killed ends with Java's own status, so only the store can tell."""
    is_open = {
        "activemq": lambda it: b"cleanShutdown=true" not in archive(it, f"{DATA}/kahadb/db.data"),
        "rocketmq": lambda it: archive(it, "/var/tmp/store/abort"),
    }
    return {name for name in is_open.keys() & containers.keys() if is_open[name](containers[name])}


def runs_as_root(container):
    status = container.exec_run(["cat", "/proc/1/status"]).output.decode()
    return re.search(r"Uid:\s+(\d+)", status)[1] == "0"


def assert_sigterm_stops_in_order(compose, containers):
    assert open_stores(containers) == containers.keys() & {"activemq", "rocketmq"}
    began = steady_time()
    compose("stop")
    assert steady_time() - began < 45
    statuses = {name: container.wait()["StatusCode"] for name, container in containers.items()}
    assert statuses == {name: ORDERLY_STATUS[name] for name in containers}
    assert not open_stores(containers)


def assert_health_check_leaves_the_name_server_quiet(containers):
    _, *check = containers["rocketmq"].attrs["Config"]["Healthcheck"]["Test"]
    before = len(containers["rocketmq-namesrv"].logs())
    for _ in range(4):
        containers["rocketmq"].exec_run(check)
    # One may come from a check that timed out on a busy machine.
    assert containers["rocketmq-namesrv"].logs()[before:].count(b"Connection reset") <= 1


def test_every_service_has_a_health_check_and_loopback_ports(compose):
    services = json.loads(compose("config", "--format=json"))["services"]
    assert services.keys() >= URLS.keys() == {"rabbitmq", "activemq", "rocketmq", "redis"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_stack_comes_up_stops_in_order_and_its_volumes_outlast_its_containers(compose, services):
    compose("up", "--wait")
    containers = services()
    assert containers.keys() == ORDERLY_STATUS.keys()
    assert [name for name, container in containers.items() if runs_as_root(container)] == []
    assert_health_check_leaves_the_name_server_quiet(containers)
    for broker in BROKERS:
        with unimq.connect(URLS[broker], dedup=URLS["redis"]) as client:
            client.queue("kept").publish(broker)
    store = redis.from_url(URLS["redis"])
    store.set("kept", "redis")
    assert store.config_get("appendonly", "maxmemory-policy") == {
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
    }

    assert_sigterm_stops_in_order(compose, containers)
    compose("down")
    compose("up", "--wait")
    assert redis.from_url(URLS["redis"]).get("kept") == b"redis"
    for broker in BROKERS:
        with unimq.connect(URLS[broker], dedup=URLS["redis"]) as client:
            assert [message.text for message in client.queue("kept").receive(timeout=30)] == [broker]


def test_archived_activemq_image_works_and_the_pinned_one_opens_its_volume(compose, services, monkeypatch):
    with monkeypatch.context() as archived:
        archived.setenv("UNIMQ_ACTIVEMQ_IMAGE", "apache/activemq-classic:6.2.0")
        compose("up", "--wait", "activemq")
        assert runs_as_root(services()["activemq"])
        with unimq.connect(URLS["activemq"], dedup="") as client:
            client.queue("kept").publish("stored by root")
        assert_sigterm_stops_in_order(compose, services())

    compose("up", "--wait", "activemq")
    assert not runs_as_root(services()["activemq"])
    with unimq.connect(URLS["activemq"], dedup="") as client:
        assert [message.text for message in client.queue("kept").receive(timeout=30)] == ["stored by root"]
