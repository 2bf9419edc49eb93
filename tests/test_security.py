"""Credentials and TLS against real servers that demand them, and URLs that point at the wrong thing."""

import logging
import socket
import ssl
import time
import traceback
from contextlib import ExitStack, closing
from datetime import datetime
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import unimq
from unimq._engine.connections import Connector
from unimq.adapter import find_plugin
from unimq.dedup import stores
from unimq.dedup.redis_client import RedisClient
from unimq.port import Deadline
from unimq.testing import Inbox, Tls, eventually, start

pytestmark = pytest.mark.xdist_group("security")

BROKERS = ["activemq", "rabbitmq", "rocketmq"]
PASSWORD = "s3cr3t:/@\\n #é-hunter2"
WRONG = "wr0ng-hunter2"


def issue(folder, name):
    authority = trustme.CA()
    # Erlang refuses a client certificate that names only an address.
    certificate = authority.issue_cert("unimq.invalid", "127.0.0.1")
    files = Tls(*(folder / f"{name}-{part}.pem" for part in ("ca", "cert", "key")))
    authority.cert_pem.write_to_path(files.cafile)
    certificate.cert_chain_pems[0].write_to_path(files.certfile)
    certificate.private_key_pem.write_to_path(files.keyfile)
    return files


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    tls = issue(tmp_path_factory.mktemp("tls"), "ours")
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(start(name, credentials=("app", PASSWORD), tls=tls))
            for name in (*BROKERS, "redis")
        }


@pytest.fixture(autouse=True)
def no_password_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert "hunter2" not in "".join(
        logging.Formatter().format(record) for record in caplog.get_records("call")
    )


def changed(url, *, scheme=None, password=PASSWORD, host="127.0.0.1", port=None, **options):
    parts = urlsplit(url)
    query = {name: value for name, value in (dict(parse_qsl(parts.query)) | options).items() if value}
    netloc = f"app:{quote(password, safe='')}@{host}:{port or parts.port}"
    return parts._replace(scheme=scheme or parts.scheme, netloc=netloc, query=urlencode(query)).geturl()


def plain(url, **changes):
    scheme = urlsplit(url).scheme.removesuffix("+ssl").replace("amqps", "amqp").replace("rediss", "redis")
    return changed(url, scheme=scheme, cafile=None, certfile=None, keyfile=None, **changes)


def reach(url, timeout=60):
    options = (
        {"url": "memory://security", "dedup": url} if url.startswith("redis") else {"url": url, "dedup": ""}
    )
    unimq.connect(**options, timeout=timeout).close()


def refusal(url, timeout=60):
    """The error of connecting, which must come without the password and long before the default timeout."""
    began = time.monotonic()
    with pytest.raises(unimq.Error) as caught:
        reach(url, timeout)
    assert time.monotonic() - began < min(timeout + 3, 15)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    return caught.value


@pytest.mark.parametrize("broker", BROKERS)
def test_everything_works_with_a_password_a_private_ca_and_a_client_certificate(servers, broker):
    def fail_on_poison(message):
        assert message.body != b"poison"

    with unimq.connect(servers[broker].url, dedup=servers["redis"].url) as mq:
        topic, inbox, heard = mq.topic("secure"), Inbox(fail_on_poison), Inbox()
        group = topic.group("g")
        consumer = group.consume(inbox, retry=unimq.Retry(times=1, delay=0.1))
        topic.broadcast().consume(heard)
        big = bytes(3_000_000)
        topic.publish_many([unimq.Outgoing(big, id=broker)] * 2 + [b"poison"])
        assert eventually(group.dead_letters.peek)[0].body == b"poison"
        assert [message.body for message in inbox.wait(1)] == [big]
        assert len(heard.wait(3)) == 3
        assert "hunter2" not in repr([mq, topic, group, consumer, vars(mq), servers[broker]])


@pytest.mark.parametrize("name", [*BROKERS, "redis"])
class TestRefusals:
    def test_wrong_password_fails_at_once(self, servers, name):
        error = refusal(changed(servers[name].url, password=WRONG))
        assert isinstance(error, unimq.Refused) and "password" in str(error)

    def test_certificate_from_an_unknown_ca_is_refused(self, servers, name, tmp_path):
        for cafile in (None, issue(tmp_path, "theirs").cafile):
            error = refusal(changed(servers[name].url, cafile=cafile))
            assert isinstance(error, unimq.ConfigError) and "certificate" in str(error)

    def test_certificate_for_another_name_is_refused(self, servers, name):
        error = refusal(changed(servers[name].url, host="localhost"))
        assert isinstance(error, unimq.ConfigError) and "mismatch" in str(error)

    def test_certificate_is_held_against_the_name_that_the_url_gives(self, servers, name):
        url = servers[name].url
        reach(changed(url, host="localhost", servername="unimq.invalid"))
        assert "servername=NAME" in str(refusal(changed(url, servername="other.invalid")))

    def test_without_its_name_a_certificate_still_needs_the_right_ca(self, servers, name, tmp_path):
        url = changed(servers[name].url, host="localhost", check_hostname="false")
        reach(url)
        assert "cafile=FILE" in str(refusal(changed(url, cafile=issue(tmp_path, "theirs").cafile)))

    def test_missing_client_certificate_is_an_error(self, servers, name):
        assert "127.0.0.1" in str(refusal(changed(servers[name].url, certfile=None, keyfile=None)))

    def test_plain_scheme_on_a_tls_port_is_an_error(self, servers, name):
        assert isinstance(refusal(plain(servers[name].url)), unimq.Unavailable)

    def test_closed_port_is_named(self, servers, name):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            port = closed.getsockname()[1]
            error = refusal(plain(servers[name].url, port=port))
        assert isinstance(error, unimq.Unavailable) and str(port) in str(error) and "refused" in str(error)

    def test_silent_port_ends_by_the_timeout(self, servers, name):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            for url in (plain, changed):
                error = refusal(url(servers[name].url, port=silent.getsockname()[1]), timeout=0.5)
                assert isinstance(error, unimq.Unavailable)


def homemade(path, name, issuer=None, *, is_ca=False):
    """As a plain `openssl req` makes it: with no key usage, key identifiers or alternative names."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer_name, issuer_key = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), 1 + is_ca, datetime(2020, 1, 1), datetime(2120, 1, 1)
    ).add_extension(x509.BasicConstraints(is_ca, None), critical=False)
    pem = serialization.Encoding.PEM
    path.write_bytes(builder.sign(issuer_key, hashes.SHA256()).public_bytes(pem))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.with_suffix(".key").write_bytes(secret)
    return subject, key


@pytest.mark.parametrize("self_signed", [True, False])
def test_redis_with_a_homemade_certificate_for_another_name(tmp_path, monkeypatch, self_signed):
    def as_strict_as_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    ca, own, forged = (tmp_path / f"{name}.pem" for name in ("ca", "own", "forged"))
    homemade(own, "cache", None if self_signed else homemade(ca, "Our CA", is_ca=True))
    homemade(forged, "cache")
    trusted = own if self_signed else ca
    with start("redis", tls=issue(tmp_path, "first")) as server:
        # The recipe's own check of the server would refuse this certificate, so it is put in afterwards.
        with closing(RedisClient(find_plugin(server.url, stores(), {})[1][0], 10)) as admin:
            files = "tls-cert-file", str(own), "tls-key-file", str(own.with_suffix(".key"))
            admin.call("CONFIG", "SET", *files, "tls-auth-clients", "no")
        monkeypatch.setattr(ssl, "create_default_context", as_strict_as_python_3_13)
        url = f"rediss://127.0.0.1:{server.port}"
        assert "cafile=FILE" in str(refusal(url))
        assert "servername=NAME" in str(refusal(f"{url}?cafile={trusted}"))
        reach(f"{url}?cafile={trusted}&servername=cache")
        reach(f"{url}?cafile={own}&check_hostname=false")
        reach(f"{url}?ssl_ca_certs={trusted}&ssl_check_hostname=False&ssl_cert_reqs=required")
        assert "certificate" in str(refusal(f"{url}?cafile={forged}&check_hostname=false"))


def test_another_protocols_port_is_named_as_the_cause(servers):
    with start("activemq") as activemq:
        openwire, stomp = urlsplit(activemq.openwire_url).port, urlsplit(activemq.url).port
        for name, port in [
            ("activemq", openwire),
            ("rabbitmq", openwire),
            ("rocketmq", openwire),
            ("rabbitmq", stomp),
        ]:
            error = refusal(plain(servers[name].url, port=port), timeout=2)
            assert isinstance(error, unimq.Unavailable) and "Check the port" in str(error)
        assert isinstance(refusal(plain(servers["redis"].url, port=openwire)), unimq.Unavailable)


def test_unknown_virtual_host_is_named(servers):
    error = refusal(urlsplit(servers["rabbitmq"].url)._replace(path="/nowhere").geturl())
    assert isinstance(error, unimq.Refused) and "nowhere" in str(error)


def test_rabbitmq_user_who_may_not_configure_uses_what_exists(servers):
    server = servers["rabbitmq"]
    server.ctl("add_user", "limited", "pw")
    server.ctl("set_permissions", "limited", "^$", ".*", ".*")
    with unimq.connect(server.url, dedup="") as admin:
        admin.queue("existing")
        admin.topic("existing").group("g")
    url = urlsplit(server.url)._replace(netloc=f"limited:pw@127.0.0.1:{server.port}").geturl()
    check_limited_user(url, "missing")


def test_rocketmq_user_who_may_only_publish_and_subscribe_uses_what_exists(servers):
    server = servers["rocketmq"]
    with unimq.connect(server.url, dedup="") as admin:
        admin.queue("existing")
        admin.topic("existing").group("g")
    create_user, create_acl = 3001, 3006
    user = b'{"username": "limited", "password": "pw", "userType": "Normal"}'
    entries = ",".join(
        f'{{"resource": "{kind}:*", "actions": ["Pub", "Sub"], "decision": "Allow"}}'
        for kind in ("Topic", "Group")
    )
    acl = f'{{"subject": "User:limited", "policies": [{{"policyType": "Custom", "entries": [{entries}]}}]}}'
    connection = Connector(server.url).open(Deadline(30))
    [master] = connection.cluster.masters().values()
    connection.cluster.channel(master).call(create_user, {"username": "limited"}, user).ok()
    connection.cluster.channel(master).call(create_acl, {"subject": "User:limited"}, acl.encode()).ok()
    connection.close()
    url = urlsplit(server.url)._replace(netloc=f"limited:pw@127.0.0.1:{server.port}").geturl()
    check_limited_user(url, "administrator must create the RocketMQ topic 'unimq%queue%missing'")

    with unimq.connect(url, dedup="") as mq:
        (queue := mq.queue("existing")).publish("held by a consumer that dies")
        doomed = Connector(f"{url}&heartbeat=1").open(Deadline(30))
        doomed.subscribe(queue._address, 1)
        eventually(lambda: doomed.fetch(1, 0.1))
        doomed.close()
        eventually(lambda: queue.depth() == 1)
        queue.receive(timeout=30)[0].ack()
        assert queue.depth() == 0


def check_limited_user(url, names_what_is_missing):
    with unimq.connect(url, dedup="") as mq:
        queue, topic = mq.queue("existing"), mq.topic("existing")
        for target, source in [(queue, queue), (topic, topic.group("g"))]:
            source.consume(inbox := Inbox(lambda message: message.json()), retry=unimq.Retry(times=0))
            target.publish_many(["not JSON", "1"])
            assert inbox.wait(1)[0].text == "1"
            assert eventually(source.dead_letters.peek)[0].text == "not JSON"
            assert (source.depth(), source.dead_letters.depth()) == (0, 1)
        with pytest.raises(unimq.Refused, match=names_what_is_missing):
            mq.queue("missing")
