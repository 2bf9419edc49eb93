import importlib
import json
import os
import socket

import pytest
import redis
from test_cli_commands import cli

import unimq
from unimq.testing import eventually, start
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection

#: What each broker's own checks make of its stock settings.
STOCK = {
    "memory": {},
    "activemq": {"ActiveMQ version": "ok", "enableAckCompaction": "not checked"},
    "rabbitmq": {
        "RabbitMQ version": "ok",
        "frame_max": "ok",
        "consumer_timeout": "not checked",
        "loss of a node": "not checked",
        "clock of RabbitMQ": "ok",
    },
    "rocketmq": {
        "fileReservedTime on broker-a": "warning",
        "flushDiskType on broker-a": "warning",
        "timerWheelEnable on broker-a": "ok",
        "maxMessageSize on broker-a": "ok",
    },
}


def doctor(*arguments):
    result = cli("doctor", "--json", *arguments)
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert "hunter2" not in result.out + result.err
    assert all(row["remedy"] for row in rows if row["status"] in ("warning", "failed"))
    return result.code, {row["check"]: row["status"] for row in rows}


@pytest.fixture
def queues(monkeypatch):
    """Those of a new broker in memory, which the commands then use."""
    name = f"doctor-{os.urandom(8).hex()}"
    monkeypatch.setenv("UNIMQ_URL", f"memory://{name}")
    monkeypatch.delenv("UNIMQ_DEDUP_URL", raising=False)
    unimq.connect().close()
    return brokers[name].queues


def test_a_stock_broker_passes_with_its_weak_settings_named(unimq_env, unimq_target):
    code, found = doctor()
    expected = dict.fromkeys(["connection", "round trip", "permissions", "clean-up"], "ok")
    assert (expected | STOCK[unimq_target.broker]).items() <= found.items()
    assert code == 0, found


def test_it_leaves_nothing_behind(queues):
    assert cli("doctor").code == 0
    assert not queues


def test_where_nothing_can_be_deleted_it_uses_the_same_names_again(queues, monkeypatch):
    def delete(*_):
        raise unimq.Unsupported("no")

    monkeypatch.setattr(MemoryConnection, "delete", delete)
    with unimq.connect() as mq:
        mq.topic("unimq-doctor").group("check")
        mq.topic("unimq-doctor").publish("from a run that was cut short")
    assert doctor()[0] == 0
    assert [len(queue.ready) for queue in queues.values()] == [0, 0]


@pytest.mark.parametrize(
    ("is_refused", "step"),
    [(lambda address: address.kind == "topic", "publish"), (lambda address: address.dead, "dead-letter")],
)
def test_a_missing_permission_is_named(queues, monkeypatch, is_refused, step):
    def send(self, address, records, send=MemoryConnection.send):
        if is_refused(address):
            raise unimq.Refused("access denied")
        return send(self, address, records)

    monkeypatch.setattr(MemoryConnection, "send", send)
    result = cli("doctor")
    assert (result.code, queues) == (1, {})
    assert f"failed       permissions: may not {step}: access denied" in result.out


def test_a_lost_message_fails_the_round_trip(queues, monkeypatch):
    monkeypatch.setattr(importlib.import_module("unimq.cli.doctor"), "_TIMEOUT", 0.5)
    monkeypatch.setattr(MemoryConnection, "send", lambda *_: {})
    code, found = doctor()
    assert (code, found["round trip"], found["permissions"]) == (1, "failed", "not checked")


def test_redis_is_checked_even_while_the_broker_is_down():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        place = f"me:hunter2@127.0.0.1:{held.getsockname()[1]}"
        outcome = doctor("--url", f"stomp://{place}", "--dedup-url", f"redis://{place}")
    assert outcome == (1, {"connection": "failed", "dedup": "failed"})


def test_redis_settings_are_judged_as_far_as_its_user_may_see_them(queues):
    def verdicts(*arguments):
        code, found = doctor("--dedup-url", server.url, *arguments)
        return code, *(found.get(name) for name in ("dedup", "Redis maxmemory-policy", "Redis appendonly"))

    settings = {"maxmemory": "100mb", "maxmemory-policy": "volatile-lru"}
    with start("redis", settings=settings) as server, redis.Redis.from_url(server.url) as admin:
        assert verdicts() == (0, "ok", "warning", "warning")
        assert verdicts("--strict")[0] == 1
        admin.config_set("maxmemory-policy", "noeviction")
        admin.config_set("appendonly", "yes")
        assert verdicts() == (0, "ok", "ok", "ok")
        assert doctor("--dedup-url", server.url)[1]["loss of a Redis node"] == "warning"
        # The doctor's mark expires by itself, a millisecond after it is made.
        eventually(lambda: not admin.keys())
        for forbidden, expected in [
            ("-config", (0, "ok", "ok", "ok")),
            ("-info", (0, "ok", "not checked", "not checked")),
            ("-eval", (1, "failed", None, None)),
        ]:
            admin.execute_command("ACL", "SETUSER", "default", forbidden)
            assert verdicts() == expected
