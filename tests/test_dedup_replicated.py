"""Dedup on Sentinel and on Cluster. Most of these tests share one server of each form."""

import logging
import os
import re
import threading
import traceback
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme
from redis.crc import key_slot

import unimq
from unimq.dedup import ClaimState, open_store
from unimq.testing import Tls, eventually, start
from unimq.testing.local import LocalNode
from unimq.testing.redis_sentinel import SERVICE
from unimq_contract import test_dedup_store as contract
from unimq_contract.support import listen, until_marker
from unimq_contract.test_dedup_store import LONG, SHORT, claim

pytestmark = pytest.mark.xdist_group("dedup-replicated")

MINE, BUSY, DONE = ClaimState
PASSWORD = "s3cr3t:/@&+ #é-hunter2"
LOGIN = f"app:{quote(PASSWORD, safe='')}@"
#: On a Cluster, `leader()` is the master of this slot.
SLOT_0 = b"uq:{06S}"
DOCS = (Path(__file__).parents[1] / "docs/dedup-stores.md").read_text()


FORMS = {"sentinel": True, "cluster": "cluster"}


def launch(form, **options):
    return start("redis", replicated=FORMS[form], credentials=("app", PASSWORD), **options)


@pytest.fixture(scope="module")
def servers():
    with launch("sentinel") as sentinel, launch("cluster") as cluster:
        yield {"sentinel": sentinel, "cluster": cluster}


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


def only(form):
    return pytest.mark.parametrize("form", [form])


@pytest.fixture
def server(servers, form, caplog):
    caplog.set_level(logging.DEBUG)
    server = servers[form]
    server.wait_until(server.ping)
    yield server
    server.thaw()
    for node in server.nodes:
        if not node.is_running:
            node.restart()
    assert "hunter2" not in "".join(map(logging.Formatter().format, caplog.get_records("call")))


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def store(url):
    with closing(open_store(url, 2)) as store:
        yield store


@pytest.fixture
def key():
    return b"uq:{\0\xff\r\n" + os.urandom(8).hex().encode()


@pytest.fixture
def keys(key):
    """Enough for each master to have some."""
    return [b"%s%d" % (key, number) for number in range(60)]


class TestContract:
    locals().update(
        {name: staticmethod(it) for name, it in vars(contract).items() if name.startswith("test_")}
    )


def ports_in_role(server, role):
    return [port for port in server.running_ports() if server.ask(port, "ROLE")[0] == role]


def leader_port(server):
    return server.node_ports[server.nodes.index(server.leader())]


def successor(server, old):
    def ask():
        with suppress(unimq.Unavailable):
            return server.leader() is not old

    eventually(ask, timeout=60)


def answer(call):
    """What the call gives once the store answers again."""

    def ask():
        with suppress(unimq.Unavailable):
            return [call()]

    return eventually(ask, timeout=30)[0]


def refusal(url):
    with pytest.raises(unimq.Error) as caught:
        unimq.connect("memory://refused", dedup=url, timeout=2).close()
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
    return caught.value


def at(port, scheme="redis", path=""):
    return f"{scheme}://{LOGIN}127.0.0.1:{port}{path}"


def findings(store):
    return {finding.check: finding for finding in store.checks()}


@pytest.mark.parametrize("path", ["", "/2"])
def test_plain_url_is_told_the_right_one(server, form, path):
    error = refusal(at(server.port, path=path))
    rest = f"/{SERVICE}{path or '/0'}" if form == "sentinel" else ""
    assert isinstance(error, unimq.ConfigError)
    assert str(error).endswith(f"Write redis+{form}://127.0.0.1:{server.port}{rest}")


@only("sentinel")
def test_url_of_another_kind_of_server_names_what_is_there(server):
    [primary], [replica] = ports_in_role(server, "master"), ports_in_role(server, "slave")
    assert "is a read-only replica" in str(refusal(at(replica)))
    assert f"It watches: {SERVICE}" in str(refusal(server.url.replace(f"/{SERVICE}/", "/other/")))
    assert "is a Sentinel" in str(refusal(at(server.port, "redis+cluster")))
    for url in at(primary, "redis+cluster"), at(primary, "redis+sentinel", "/service"):
        assert str(refusal(url)).endswith(f"Write redis://127.0.0.1:{primary}")


def test_wrong_password_is_named(url):
    error = refusal(url.replace("hunter2", "hunter3"))
    assert isinstance(error, unimq.Refused) and "password" in str(error)


def test_tls_with_a_private_ca_and_a_client_certificate(form, tmp_path, keys):
    authority, tls = trustme.CA(), Tls(tmp_path / "ca", tmp_path / "cert", tmp_path / "key")
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tls.cafile)
    certificate.cert_chain_pems[0].write_to_path(tls.certfile)
    certificate.private_key_pem.write_to_path(tls.keyfile)
    with launch(form, tls=tls) as server, closing(open_store(server.url, 2)) as store:
        assert server.url.startswith(f"rediss+{form}://")
        store.attend("me")
        assert set(store.claim([(key, "me-1") for key in keys], LONG)) == {MINE}
        error = refusal(re.sub("cafile=[^&]*&", "", server.url))
    assert isinstance(error, unimq.ConfigError) and "certificate" in str(error)


def test_user_with_the_documented_rights_has_all_of_dedup(server, form, memory_url, caplog):
    def make_user(port, name, password):
        rights = " ".join(re.findall(rf"ACL SETUSER {name} (?:on >PASSWORD )?(.*)", DOCS)).split()
        server.ask(port, "ACL", "SETUSER", name, "on", f">{password}", *rights)

    for port in server.node_ports:
        make_user(port, "unimq", "hunter2")
        server.ask(port, "ACL", "LOG", "RESET")
    url = server.url.replace(LOGIN, "unimq:hunter2@")
    if form == "sentinel":
        for port in server.sentinel_ports:
            make_user(port, "unimq-sentinel", "own-hunter2")
        assert "sentinel_password" in str(refusal(url))
        url += "?sentinel_username=unimq-sentinel&sentinel_password=own-hunter2"
    with unimq.connect(memory_url, dedup=url) as client:
        inbox = listen(queue := client.queue("jobs"))
        queue.publish_many(unimq.Outgoing(str(n % 20), id=str(n % 20)) for n in range(40))
        assert sorted(map(int, until_marker(inbox, queue))) == list(range(20))
    log = [entry for port in server.node_ports for entry in server.ask(port, "ACL", "LOG")]
    assert [entry for entry in log if not entry[entry.index("object") + 1].startswith("client")] == []
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    with closing(open_store(url, 2)) as store:
        assert findings(store)["loss of a Redis node"].status == "ok"


@only("sentinel")
def test_sentinels_may_have_no_login_while_the_primary_has_one(server, key):
    for port in server.node_ports:
        server.ask(port, "ACL", "SETUSER", "data", "on", ">hunter2", "~*", "+@all")
    server.ask(server.port, "ACL", "SETUSER", "default", "on", "nopass", "+@all")
    url = at(server.port, "redis+sentinel", f"/{SERVICE}/3").replace(LOGIN, "data:hunter2@")
    with closing(open_store(url, 2)) as store:
        assert claim(store, key, "a") == MINE
    server.ask(server.port, "ACL", "SETUSER", "default", "off")
    assert "db3:keys=1," in server.ask(leader_port(server), "INFO", "keyspace")


@only("sentinel")
def test_known_primary_is_used_while_no_sentinel_will_answer(server, key):
    for port in server.sentinel_ports:
        server.ask(port, "ACL", "SETUSER", "brief", "on", ">hunter2", "+@all")
    with closing(open_store(server.url + "?sentinel_username=brief&sentinel_password=hunter2", 2)) as store:
        store.ping()
        for port in server.sentinel_ports:
            server.ask(port, "ACL", "SETUSER", "brief", "-@all")
            server.ask(port, "ACL", "LOG", "RESET")
        eventually(lambda: claim(store, key, "a") == MINE and server.ask(port, "ACL", "LOG"))


def test_claims_outlast_their_leases_on_every_master_while_their_client_is_there(url, store, keys):
    with closing(open_store(url, 2)) as holder:
        holder.attend("ann")
        holder.claim([(key, "ann-1") for key in keys], SHORT)
        holder.claim([(key + b"dead", "cat-1") for key in keys], SHORT)
        eventually(lambda: set(store.claim([(key + b"dead", "bob-1") for key in keys], LONG)) == {MINE})
        assert set(store.claim([(key, "bob-1") for key in keys], LONG)) == {BUSY}
    eventually(lambda: set(store.claim([(key, "bob-1") for key in keys], LONG)) == {MINE})


@only("cluster")
def test_consumer_notices_the_loss_of_any_masters_keys(server, memory_url, caplog):
    with unimq.connect(memory_url, dedup=server.url + "?lease=1") as client:
        until_marker(listen(queue := client.queue("jobs")), queue)
        for count, port in enumerate(ports_in_role(server, "master"), 1):

            def is_noticed(port=port, count=count):
                # Again and again, as a loss between reading a witness and raising it goes unseen.
                if not (noticed := caplog.text.count("has lost keys") >= count):
                    server.ask(port, "FLUSHALL")
                return noticed

            eventually(is_noticed)


@only("cluster")
def test_keys_are_found_while_their_slot_moves_to_another_master(server, store):
    stays, moves, new = b"uq:{moving}1", b"uq:{moving}2", b"uq:{moving}3"
    masters, slot = ports_in_role(server, "master"), key_slot(stays)
    for port in masters:
        server.ask(port, "FLUSHALL")
    store.remember(stays, 5, LONG)
    store.remember(moves, 6, LONG)
    [source] = [port for port in masters if server.ask(port, "CLUSTER", "COUNTKEYSINSLOT", slot) >= 2]
    target = next(port for port in masters if port != source)
    ids = {port: server.ask(port, "CLUSTER", "MYID") for port in masters}

    def migrate(*keys):
        server.ask(
            source, "MIGRATE", "127.0.0.1", target, "", 0, 5000, "AUTH2", "app", PASSWORD, "KEYS", *keys
        )

    def check():
        assert store.marks([moves, stays]) == [6, 5]
        assert store.claim([(new, "a"), (stays, "a"), (moves, "a"), (new, "b")], LONG) == [
            MINE,
            DONE,
            DONE,
            BUSY,
        ]

    server.ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", ids[source])
    server.ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", ids[target])
    migrate(moves)
    check()
    migrate(stays)
    for port in target, source:
        server.ask(port, "CLUSTER", "SETSLOT", slot, "NODE", ids[target])
    check()


def test_doctor_judges_every_master(server, store):
    masters = ports_in_role(server, "master")
    assert {finding.status for finding in store.checks()} == {"ok"}
    assert sum(check.startswith("clock of Redis") for check in findings(store)) == len(masters)
    server.ask(masters[-1], "CONFIG", "SET", "appendfsync", "no")
    [check] = [finding.check for finding in store.checks() if finding.status != "ok"]
    server.ask(masters[-1], "CONFIG", "SET", "appendfsync", "everysec")
    assert check == "Redis appendfsync" + (f" at 127.0.0.1:{masters[-1]}" if masters[1:] else "")


@only("sentinel")
def test_doctor_warns_when_no_sentinel_may_be_lost(server, store):
    server.ask(server.port, "SENTINEL", "SET", SERVICE, "quorum", 3)
    finding = findings(store)["loss of a Redis node"]
    server.ask(server.port, "SENTINEL", "SET", SERVICE, "quorum", 2)
    assert finding.status == "warning" and "needs 3 of the Sentinels" in finding.detail


def test_no_mark_is_lost_in_a_manual_failover(server, form, store, key):
    """Sentinel lets the old primary take writes for a while, which it never copies to the new one."""
    old, port, written = server.leader(), leader_port(server), []
    store.ping()
    if form == "sentinel":
        # It refuses until it has heard from the replica.
        answer(lambda: server.ask(server.port, "SENTINEL", "FAILOVER", SERVICE))
    else:
        server.ask(int(server.ask(port, "ROLE")[2][0][1]), "CLUSTER", "FAILOVER")

    def write_until_replaced():
        written.append(b"%s%s%d" % (SLOT_0, key, len(written)))
        answer(lambda: store.remember(written[-1], 7, LONG))
        with suppress(unimq.Unavailable):
            return server.leader() is not old

    eventually(write_until_replaced, timeout=60)
    with closing(open_store(server.url, 2)) as other:
        eventually(lambda: answer(lambda: store.marks(written) == other.marks(written) == [7] * len(written)))
    if form == "sentinel":
        store.remember(last := key + b"last", 7, LONG)
        assert server.ask(port, "ROLE")[0] == "master" and not server.ask(port, "EXISTS", last)
        # Sooner than Sentinel would.
        server.ask(port, "REPLICAOF", "127.0.0.1", leader_port(server))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_consumer_goes_on_after_the_loss_of_a_master_and_repeats_nothing(
    server, store, memory_url, keys, fault
):
    handled, lost = Counter(), threading.Event()

    def handle(message):
        handled[message.id] += 1
        if len(handled) == 100 and not lost.is_set():
            getattr(old, fault)()
            lost.set()

    old, ids = server.leader(), [f"{keys[0][-12:].decode()} {number}" for number in range(300)]
    # Their leases run out during the failover, and their holder has not been to the new master.
    keys = [SLOT_0 + key for key in keys]
    store.claim([(key, "away-1") for key in keys], SHORT)
    # Redis confirms a write before it has copied it.
    store.finish(copied := SLOT_0 + os.urandom(8).hex().encode(), LONG)
    eventually(lambda: any(server.ask(port, "KEYS", copied) for port in ports_in_role(server, "slave")))
    with unimq.connect(memory_url, dedup=server.url) as client:
        queue = client.queue("jobs")
        queue.publish_many(unimq.Outgoing("x", id=id) for id in ids)
        queue.consume(handle)
        assert lost.wait(30)
        successor(server, old)
        assert answer(lambda: set(store.claim([(key, "other-1") for key in keys], LONG))) == {BUSY}
        if fault == "kill":
            assert findings(store)["loss of a Redis node"].status == "warning"
        # The recipe's own would wait until Sentinel has demoted it.
        LocalNode.thaw(old)
        queue.publish_many(unimq.Outgoing("x", id=id) for id in [*ids, "marker" + ids[0]])
        eventually(lambda: len(handled) > len(ids) and queue.depth() == 0, timeout=60)
        assert set(handled.values()) == {1} and not queue.dead_letters.peek()
