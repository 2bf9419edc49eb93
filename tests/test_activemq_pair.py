"""ActiveMQ as a primary and a standby on one store."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from test_cli_doctor import doctor
from test_security import issue

import unimq
from unimq._engine.connections import Connector
from unimq.port import Address, Deadline
from unimq.record import Record, now_ms
from unimq.testing import eventually, ports, start
from unimq_activemq import names, overdue
from unimq_contract.support import dead, fail, listen, until_marker
from unimq_pytest import shared_servers

pytestmark = pytest.mark.xdist_group("activemq-pair")


@pytest.fixture(scope="module")
def shared_pair():
    with start("activemq", replicated=True) as server:
        assert leader(server) is server.nodes[0]
        yield server


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    shared_pair.thaw()
    for node in shared_pair.nodes:
        if not node.is_running:
            node.restart()


@pytest.fixture
def name():
    return os.urandom(8).hex()


def leader(server):
    def ask():
        with suppress(unimq.Unavailable):
            return server.leader()

    return eventually(ask)


def standby(server):
    return server.nodes[1 - server.nodes.index(leader(server))]


def fail_over(server):
    successor = standby(server)
    leader(server).kill()
    assert leader(server) is successor


def hosts(server):
    return urlsplit(server.url).netloc.split(",")


def test_standby_listens_only_once_it_has_taken_over(pair):
    def listening():
        return [ports.is_listening(int(host.rpartition(":")[2])) for host in hosts(pair)]

    first, second = leader(pair), standby(pair)
    assert listening() == [node is first for node in pair.nodes]
    first.restart()
    assert leader(pair) is second
    assert listening() == [node is second for node in pair.nodes]


def test_standby_has_all_that_the_killed_primary_confirmed(pair, name):
    with unimq.connect(pair.url, dedup="") as mq:
        queue, topic = mq.queue(name, ordered=True), mq.topic(name)
        failing = topic.group("failing")
        listen(failing, fail, retry=unimq.Retry(times=0))
        topic.publish("buried")
        dead(failing)
        topic.group("unused")
        queue.publish_many(["1", "2", "3"])
        mq.queue(f"{name}-later").publish("delayed", delay=1)
    fail_over(pair)

    with unimq.connect(pair.url, dedup="") as mq:
        assert [letter.text for letter in dead(mq.topic(name).group("failing"))] == ["buried"]
        mq.topic(name).publish("after")
        assert listen(mq.topic(name).group("unused")).wait()[0].text == "after"
        queue = mq.queue(name, ordered=True)
        assert until_marker(listen(queue), queue) == ["1", "2", "3"]
        assert listen(mq.queue(f"{name}-later")).wait()[0].text == "delayed"


def test_nobody_leads_while_the_primary_is_frozen_and_a_publish_waits_for_its_end(pair, name):
    frozen, other = leader(pair), standby(pair)
    with unimq.connect(pair.url, dedup="", timeout=120) as mq, ThreadPoolExecutor() as pool:
        inbox = listen(mq.queue(name))
        frozen.freeze()
        publishing = pool.submit(mq.queue(name).publish, "meanwhile")
        other.restart()
        with pytest.raises(unimq.Unavailable, match="lock"):
            pair.leader()
        assert not publishing.done()
        frozen.kill()
        assert inbox.wait()[0].id == publishing.result()
        assert leader(pair) is other


def test_publisher_sends_on_a_delayed_message_that_the_earlier_primary_took(pair, name, monkeypatch):
    monkeypatch.setattr(overdue, "_watched", {})
    address, got = Address("queue", name), []
    with closing(Connector(pair.url).open(Deadline(60))) as publisher:
        publisher.send(address, [Record("delayed", b"", published_at=1, due=now_ms() + 1000)])
    fail_over(pair)
    with (
        closing(Connector(pair.url).open(Deadline(60))) as publisher,
        closing(Connector(pair.url).open(Deadline(60))) as foreign,
    ):
        foreign.session.subscribe(names.destination(address), lambda headers, _: got.append(headers), {})
        eventually(lambda: publisher.ping() or foreign.session.idle(0) or got)
    assert got[0]["unimq_id"] == "delayed"


def test_scheduler_credentials_and_tls_pass_to_the_standby(name, tmp_path):
    options = {"credentials": ("app", "p@ss"), "tls": issue(tmp_path, "ours")}
    with start("activemq", replicated=True, settings={"schedulerSupport": True}, **options) as server:
        with unimq.connect(server.url, dedup="") as mq:
            mq.queue(name).publish("scheduled", delay=2)
        fail_over(server)
        with pytest.raises(unimq.Refused):
            unimq.connect(server.url.replace("app:", "other:"), dedup="")
        # Only the scheduler can bring it to a consumer that is not unimq.
        with closing(Connector(server.url).open(Deadline(60))) as foreign:
            got = []
            foreign.session.subscribe(f"/queue/{name}", lambda headers, _: got.append(headers), {})
            eventually(lambda: foreign.session.idle(0) or got)
        assert "scheduledJobId" in got[0]


def test_setting_that_would_make_two_primaries_is_refused():
    with pytest.raises(unimq.ConfigError, match="both nodes would be primaries"):
        start("activemq", replicated=True, settings={"persistent": False})


def test_doctor_warns_only_of_hosts_that_are_brokers_of_their_own(pair, request):
    primary = hosts(pair)[pair.nodes.index(leader(pair))]
    another = urlsplit(shared_servers(request.config).url("activemq")).netloc
    verdicts = {
        pair.url: "not checked",
        f"stomp://{primary},{primary.replace('127.0.0.1', 'localhost')}": "not checked",
        f"stomp://{primary},{another}": "warning",
    }
    assert {url: doctor("--url", url)[1]["loss of a node"] for url in verdicts} == verdicts


@pytest.mark.parametrize(("ahead", "status"), [(0, "ok"), (7200, "warning"), (-7200, "warning")])
def test_doctor_reads_the_brokers_clock(pair, monkeypatch, ahead, status):
    monkeypatch.setattr("unimq.diagnostics.now_ms", lambda: now_ms() + ahead * 1000)
    assert doctor("--url", pair.url)[1]["clock of ActiveMQ"] == status
