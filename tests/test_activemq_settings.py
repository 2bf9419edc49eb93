"""ActiveMQ brokers whose settings are not the stock ones, and Artemis."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import unimq
from unimq._engine.connections import Connector
from unimq.admin import Admin
from unimq.port import Address, Deadline, Missing
from unimq.testing import Inbox, LocalServer, Options, eventually, java, start
from unimq.testing.cleanup import remove
from unimq_activemq import names, notes
from unimq_activemq.server import ActiveMQServer
from unimq_contract.support import dead, fail, listen, until_marker
from unimq_pytest import shared_servers

pytestmark = pytest.mark.xdist_group("activemq-settings")

DOC = (Path(__file__).parents[1] / "docs/activemq.md").read_text("utf-8")
RIGHTS, RIGHTS_TO_MOVE = re.findall(r"(?:<authorizationEntry .*\n)+", DOC)
#: The JDK's class stands for a group, since ActiveMQ's own is in a jar that the recipe does not fetch.
GROUP = "com.sun.security.auth.UserPrincipal"
USERS = ["app", "mover", "root"]
MEMBER = '<entry key="{0}"><set><bean class="{1}"><constructor-arg value="{0}"/></bean></set></entry>'
#: `app` has the first rights alone, and `mover` has both.
SECURITY = f"""<plugins>
  <bean xmlns="http://www.springframework.org/schema/beans"
        class="org.apache.activemq.security.SimpleAuthenticationPlugin">
    <property name="userPasswords"><map>
      {"".join(f'<entry key="{user}" value="p"/>' for user in USERS)}
    </map></property>
    <property name="userGroups"><map>{"".join(MEMBER.format(user, GROUP) for user in USERS)}</map></property>
  </bean>
  <authorizationPlugin><map><authorizationMap groupClass="{GROUP}"><authorizationEntries>
    {RIGHTS.replace('"app"', '"app,mover"')}{RIGHTS_TO_MOVE.replace('"app"', '"mover"')}
    <authorizationEntry queue=">" read="root" write="root" admin="root"/>
    <authorizationEntry topic=">" read="root" write="root" admin="root"/>
  </authorizationEntries></authorizationMap></map></authorizationPlugin>
</plugins>""".replace("<authorizationEntry ", f'<authorizationEntry groupClass="{GROUP}" ')
SOME_VIRTUAL_TOPICS = """<destinationInterceptors><virtualDestinationInterceptor><virtualDestinations>
  <virtualTopic name="VirtualTopic.signups" prefix="Consumer.*."/>
  <virtualTopic name="VirtualTopic.on.>" prefix="Consumer.*."/>
</virtualDestinations></virtualDestinationInterceptor></destinationInterceptors>"""


@contextmanager
def running(server):
    with server:
        server.start()
        yield server


def configured(folder, xml, settings):
    class Server(ActiveMQServer):
        configuration = folder / "activemq.xml"

        def make_url(self, *schemes):
            return super().make_url(*schemes).replace("//", "//root:p@")

    stock = ActiveMQServer.configuration.read_text("utf-8")
    Server.configuration.write_text(stock.replace("</broker>", f"{xml}</broker>"), "utf-8")
    return running(Server(Options(settings=settings, version=os.environ.get("UNIMQ_ACTIVEMQ_VERSION"))))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has users, a scheduler, and virtual topics for some names only."""
    folder = tmp_path_factory.mktemp("activemq")
    with configured(folder, SECURITY + SOME_VIRTUAL_TOPICS, {"schedulerSupport": True}) as server:
        yield server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def login(server, stack):
    return lambda user: stack.enter_context(Admin(server.url.replace("root:", f"{user}:")))


@pytest.fixture
def foreign(server, stack):
    """A plain STOMP subscriber. Its `until` waits for a body, and returns all so far with their times."""

    def subscribe(destination):
        session, got = stack.enter_context(closing(Connector(server.url).open(Deadline(60)))).session, []
        session.subscribe(destination, lambda _, body: got.append((body, time.time())), {})
        session.confirm()

        def until(body):
            session.wait(lambda: body in dict(got))
            return got

        return until

    return subscribe


def test_everything_works_with_the_documented_rights(request, server, login, caplog):
    redis = shared_servers(request.config).url("redis")
    with unimq.connect(server.url.replace("root:", "app:"), dedup=redis) as mq:
        with pytest.raises(unimq.Refused):
            mq.queue("others").publish("x")
        jobs, topic = mq.queue("jobs"), mq.topic("signups")
        everyone = listen(topic.broadcast())
        for target, source in [(jobs, jobs), (topic, topic.group("sms", keys=["wanted"]))]:
            with source.consume(failing := Inbox(fail), retry=unimq.Retry(times=1, delay=0.1)):
                id = target.publish("fails", key="wanted", delay=0.1)
                assert [letter.id for letter in dead(source)] == [id]
            assert len(failing.failures) == 2
            with source.consume(inbox := Inbox()):
                assert source.dead_letters.replay() == 1
                inbox.wait(1)
                target.publish("a copy", id=id, key="wanted" if source is jobs else "unwanted")
                assert until_marker(inbox, target, key="wanted") == ["fails"]
        everyone.wait_for("fails")

    admin = login("app")
    address, token = admin.address("jobs"), "0" * 32
    admin.call(lambda it: it.set_tally(address, token, 1) or it.update_note(address, lambda old: old))
    assert admin.call(lambda it: (it.tally(address, token), type(it.note(address)))) == (1, str)
    assert admin.call(lambda it: it.destinations.has_scheduler())
    with pytest.raises(Missing):
        admin.depth(admin.address("signups/smss"))
    with closing(Connector(server.url.replace("root:", "app:")).open(Deadline(30))) as connection:
        admin.client.queue("jobs").publish("kept")
        connection.subscribe(Address("queue", "jobs"), 1)
        [delivery] = eventually(lambda: connection.fetch(1, 0.05))
        connection.give_back([delivery.receipt])
        connection.ack([delivery.receipt])
        connection.finish()
    assert admin.depth(address) == 0
    assert "not authorized" not in caplog.text
    assert set(re.findall(r"not authorized to .*?: (\S+)", (server.folder / "activemq.log").read_text())) <= {
        "queue://others"
    }


def test_note_that_nobody_updates_is_rewritten_by_another_writer(login, monkeypatch):
    def stored(connection):
        bodies = []
        connection.session.browse(names.note_queue(idle), lambda _, body: bodies.append(body))
        return bodies

    idle, busy = Address("group", "idle", "g"), Address("queue", "busy")
    login("app").call(lambda connection: connection.update_note(idle, lambda _: "kept"))
    monkeypatch.setattr(notes, "IDLE", 0)
    admin = login("app")
    eventually(lambda: admin.call(lambda it: it.update_note(busy, str) or stored(it) == [b"2\nkept"]))


def test_group_that_no_virtual_topic_feeds_is_refused_and_nobody_sees_the_probe(login, foreign):
    mq = login("root").client
    subscriber = foreign("/topic/VirtualTopic.>")
    other_group = foreign("/queue/Consumer.other.VirtualTopic.on.probed")
    for _ in range(2):
        with pytest.raises(unimq.ConfigError, match="destinationInterceptors") as refusal:
            mq.topic("off").group("g")
    assert re.search("<virtualTopic .*/>", DOC)[0] in str(refusal.value)
    (topic := mq.topic("on.probed")).group("g")
    topic.publish("marker")
    assert len(subscriber(b"marker")) == len(other_group(b"marker")) == 1


@pytest.mark.parametrize("destination", ["/queue/on.time", "/topic/VirtualTopic.on.time"])
def test_scheduler_holds_a_delayed_message_for_a_foreign_consumer(login, foreign, destination):
    mq, until = login("root").client, foreign(destination)
    target, began = (mq.queue if "/queue/" in destination else mq.topic)("on.time"), time.time()
    target.publish_many([unimq.Outgoing("delayed", delay=1), "ready"])
    (first, _), (_, arrived_at) = until(b"delayed")
    assert first == b"ready" and arrived_at >= began + 1


def test_scheduled_messages_are_moved_once_and_whole(login, memory_url, stack):
    old, new = login("mover"), stack.enter_context(Admin(memory_url))
    topic, paths = old.client.topic("signups"), ["jobs", "signups/a", "signups/b"]
    topic.group("a"), topic.group("b")
    for target in (old.client.queue("jobs"), topic):
        target.publish(b"\0later", key="é:🙂", headers={"h": "v"}, id="later", delay=3600, ttl=7200)
    assert old.client.queue("jobs").purge() == 0

    def waiting(admin, path):
        records = []
        admin.call(lambda connection: connection.take_waiting(admin.address(path), records.extend))
        return records

    moves = [old.move(path, new, ordered=False) for path in paths]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda move: move.run(threading.Event(), follow=False), moves)) == [0, 0, 0]
    for path in paths:
        [record] = waiting(new, path)
        assert (record.id, record.body, record.key, record.headers) == (
            "later",
            b"\0later",
            "é:🙂",
            {"h": "v"},
        )
        assert record.due + 3000_000 < record.expires

    topic.group("c")
    with pytest.raises(unimq.Unsupported):
        remove(old, Address("topic", "signups"))
    assert waiting(old, "signups/c") == []


def test_without_advisories_missing_virtual_topics_are_still_found(tmp_path):
    with (
        configured(tmp_path, SOME_VIRTUAL_TOPICS, {"advisorySupport": False}) as server,
        Admin(server.url) as admin,
    ):
        with pytest.raises(unimq.ConfigError, match="destinationInterceptors"):
            admin.client.topic("off").group("g")
        assert admin.depth(admin.address("cannot-tell")) == 0


def test_group_consumer_starts_and_reads_its_note_while_the_store_is_full():
    settings = {
        "systemUsage.storeUsage.limit": 4_000_000,
        "persistenceAdapter.journalMaxFileLength": 1_000_000,
    }
    with start("activemq", settings=settings) as server:
        with Admin(server.url, timeout=2) as admin:
            (topic := admin.client.topic("t")).group("g")
            address = admin.address("noted")
            admin.call(lambda connection: connection.update_note(address, lambda _: "kept"))
            with pytest.raises(unimq.Unavailable):
                for _ in range(100):
                    topic.publish(bytes(500_000))
        with Admin(server.url + "?heartbeat=1", timeout=8) as admin:
            assert admin.call(lambda connection: connection.note(address)) == "kept"
            listen(admin.client.topic("t").group("g")).wait(1)


class Artemis(LocalServer):
    def ping(self):
        """Listening has to do, as no client of ours will talk to it."""

    def launch(self):
        self.url = self.make_url("stomp", "stomp+ssl")
        parts = [f"org.apache.artemis:artemis-{part}:2.55.0" for part in ("server", "stomp-protocol")]
        jvm = java.command(Path(__file__).parent / "artemis/Launcher.java", *parts)
        self.spawn("artemis", [*jvm, "Launcher", f"tcp://127.0.0.1:{self.port}?protocols=STOMP"], self.port)


def test_artemis_is_refused():
    with running(Artemis(Options())) as server, pytest.raises(unimq.ConfigError, match="is ActiveMQ Artemis"):
        unimq.connect(server.url, dedup="")
