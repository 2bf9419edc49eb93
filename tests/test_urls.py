"""Parsing only: nothing here opens a socket."""

import re
import traceback
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import unimq
from unimq._engine.connections import Connector
from unimq.adapter import Plugin, find_plugin
from unimq.dedup import open_store

PLUGIN = Plugin(
    schemes={"plain": 7},
    tls_schemes={"tls": 7},
    requirement="",
    takes_path=True,
    options={"shards": int, "client.*": str, "client.id": str.upper},
)


def parse(url):
    return find_plugin(url, {"test": PLUGIN}, {"heartbeat": 10})[1]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("amqp://a", "amqp://a:5672"),
        ("amqps://a/vhost", "amqps://a:5671"),
        ("stomp://a/", "stomp://a:61613"),
        ("rocketmq://a", "rocketmq://a:9876"),
        ("memory://a", "memory://a"),
        ("AMQP://A:1", "amqp://a:1"),
        (" \tamqp://a:1\r\n", "amqp://a:1"),
        ("amqp://me:pw@a:1,b, c:3", "amqp://a:1,amqp://b:5672,amqp://c:3"),
        ("rocketmq://a:1;b:2;", "rocketmq://a:1,rocketmq://b:2"),
        ("amqp://me:p;w@a;b", "amqp://a:5672,amqp://b:5672"),
        ('"amqp://a:1"', "amqp://a:1"),
        ("\ufeffUNIMQ_URL=amqp://a:1", "amqp://a:1"),
        ("export UNIMQ_URL='amqp://a:1'\n", "amqp://a:1"),
        ("“ <amqp://a:1> ”", "amqp://a:1"),
        ("amqp://a:1/http://host", "amqp://a:1"),
        ("amqp://[::1]", "amqp://[::1]:5672"),
        ("amqp://a,[::1]:1,[fe80::2]", "amqp://a:5672,amqp://[::1]:1,amqp://[fe80::2]:5672"),
    ],
)
def test_hosts_and_ports(url, name):
    assert str(Connector(url)) == name


def test_every_host_gets_the_decoded_settings():
    for endpoint in parse("plain://m%40e:p%2F%3A%C3%A9+@a,b/%2F?heartbeat=2.5"):
        assert (endpoint.username, endpoint.password, endpoint.path) == ("m@e", "p/:é+", "/")
        assert endpoint.heartbeat == 2.5


def test_a_plug_in_gets_its_own_options_as_values():
    [endpoint] = parse("plain://a?shards=3&client.secret=qzq&client.id=me")
    assert endpoint.options == {"heartbeat": 10, "shards": 3, "client.secret": "qzq", "client.id": "ME"}
    assert "qzq" not in repr(endpoint)
    assert parse("plain://a")[0].options == {"heartbeat": 10}


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ("shards=qzq", "shards has a value that it does not take"),
        ("shard=qzq", r"unknown URL option 'shard'. Known: heartbeat, shards, client.\*"),
        ("client.a=qzq&client.a=b", "given twice"),
    ],
)
def test_a_bad_option_of_a_plug_in_is_named_and_its_value_is_not(query, problem):
    with pytest.raises(unimq.ConfigError, match=problem) as caught:
        parse(f"plain://a?{query}")
    assert "qzq" not in str(caught.value) and not caught.value.__context__


@pytest.mark.parametrize(
    "url",
    [
        *("", "a", "a:1", "amqp:a", "amqp:/a", "://a", "amqp://", "amqp://me@", "amqp://a,", "amqp://a#b"),
        *("amqp://a:x", "amqp://a:0", "amqp://a:65536", "amqp://a:-1", "amqp://a:1:2", "amqp://a..b"),
        *("amqp://::1", "amqp://[::1", "amqp://[a]", "amqp://[::1]x", "amqp://a b", "amqp://a\0"),
        *("amqp://me:p\nw@a", "amqp://me:%ff@a", "amqp://me:\udcff@a"),
    ],
    ids=ascii,
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(unimq.ConfigError, match="malformed URL"):
        Connector(url)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        (b"amqp://a", "must be text, not bytes"),
        ("kafka://a", "unknown URL scheme 'kafka'. Known: amqp, amqps, memory, rocketmq"),
        ("amqp://a?beat=1", "unknown URL option 'beat'. Known: heartbeat, prefix$"),
        ("amqps://a?beat", "Known: heartbeat, prefix, cafile, certfile, keyfile"),
        ("amqp://a?cafile=x", "needs the TLS scheme"),
        ("amqp://a?heartbeat=0", "heartbeat must be from 1 to 3600"),
        ("amqp://a?heartbeat=nan", "heartbeat must be from 1 to 3600"),
        ("amqp://a?heartbeat=1&heartbeat=2", "heartbeat is given twice"),
        ("amqps://a?cafile=", "cafile is empty"),
        ("amqps://a?cafile=absent.pem", "cannot load the TLS files .*absent.pem"),
        ("amqps://a?cafile=%00", "cannot load the TLS files"),
        ("amqps://a?keyfile=x", "keyfile needs certfile"),
        ("amqps://a?ssl_ca_certs=absent.pem", "cannot load the TLS files .*absent.pem"),
        ("amqps://a?check_hostname=false", "needs cafile too"),
        ("amqps://a?check_hostname=never", "must be true or false"),
        ("amqps://a?servername=a..b", "must be a host name"),
        ("amqps://a?servername=%00", "must be a host name"),
        ("stomp://a/path", "takes no path"),
    ],
)
def test_an_error_names_its_cause(url, problem):
    with pytest.raises(unimq.ConfigError, match=problem):
        Connector(url)


@pytest.mark.parametrize(
    ("pasted", "shown"),
    [
        ("failover:(tcp://a:61616,tcp://b:61616)?randomize=false", "stomp://a:61613,b:61613 for activemq"),
        ("failover://(ssl://a:61617?x=1,ssl://b:61617)", "stomp+ssl://a:61612,host2:61612"),
        ("tcp://a:61616?jms.password=correct horse battery", "stomp://a:61613 for"),
        ("tcp://me:1234,word", "stomp://me:61613,host2:61613 for"),
        ("failover:tcp://a:1,tcp://b:2", "stomp://a:61613,b:61613"),
        ("failover:(stomp://a:1,stomp://b:2)", ": stomp://a:PORT,b:PORT"),
        ("(tcp://a:1,tcp://b:2)?ha=true", "stomp://a:61613,b:61613"),
        ("tcp://a:61616", "stomp://a:61613"),
        ("a:5672", ": amqp://a:5672 for rabbitmq"),
        ("a:5671", ": amqps://a:5671 for rabbitmq"),
        ("a:9876;b:9876", ": rocketmq://a:9876,b:9876"),
        ("amqp://a,amqp://b", ": amqp://a,b"),
        ("localhost", "scheme://host:port"),
        ("amqp://a:1 b:2", "host1:port,host2:port"),
        ('"amqp://a', "remove the stray quote"),
        ("amqp://a'", "remove the stray quote"),
        ("BROKER=amqp://a", "remove what stands before the scheme"),
        ("${BROKER}", "name of a variable"),
        ('""', "empty"),
    ],
)
def test_what_another_client_takes_is_answered_with_what_to_write(pasted, shown):
    with pytest.raises(unimq.ConfigError, match=re.escape(shown)) as caught:
        Connector(pasted)
    assert "percent-encoded" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("a:6379", ": redis://a:6379"),
        ("tls://a:6380", ": rediss://a:6379"),
        ("redis-cli -u redis://a", "remove what stands before the scheme"),
        ("UNIMQ_DEDUP_URL='redis://a;b'", "one host"),
        ("rediss://a?ssl_cert_reqs=none", "write cafile=FILE&check_hostname=false"),
        ("redis://a?ssl_ca_certs=x", "needs the TLS scheme"),
        ("amqp://a", "Known: memory, redis, redis.cluster, redis.sentinel, rediss"),
        ("redis://a,b", "one host"),
        ("redis://a/first", "database number"),
        ("redis+sentinel://a,b", "the service's name"),
        ("redis+sentinel://a/service/first", "database number"),
        ("redis+sentinel://a/service?sentinel_username=me", "needs sentinel_password"),
        ("redis+sentinel://a/service?sentinel_password=cut&short", "^unknown URL option after a password"),
        ("redis+cluster://a?sentinel_password=x", "need a redis.sentinel:// URL"),
        ("redis+cluster://a,b/1", "only database 0"),
        ("redis://a?heartbeat=1", "Known: lease"),
    ],
)
def test_a_bad_dedup_url_names_its_cause(url, problem):
    with pytest.raises(unimq.ConfigError, match=problem):
        open_store(url, 1)


def test_with_no_url_connect_never_falls_back_to_memory(monkeypatch):
    monkeypatch.delenv("UNIMQ_URL", raising=False)
    with pytest.raises(unimq.ConfigError, match="set UNIMQ_URL"):
        unimq.connect()


@pytest.mark.parametrize(
    ("package", "call", "extra"),
    [
        ("pika", "Connector('amqp://a')", "rabbitmq"),
        ("stomp", "Connector('stomp://a')", "activemq"),
        ("zstandard", "Connector('rocketmq://a')", "rocketmq"),
        ("redis", "open_store('redis://a', 1)", "redis"),
    ],
)
def test_a_missing_extra_names_its_install_command(python, package, call, extra):
    imports = "from unimq._engine.connections import Connector; from unimq.dedup import open_store"
    result = python("-c", f"import sys; sys.modules[{package!r}] = None; {imports}; {call}")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("unimq.ConfigError")
    assert last_line.endswith(f"pip install 'unimq[{extra}]'")


@given(st.text(st.characters(codec="utf-8")))
def test_any_encoded_password_arrives_whole(password):
    [endpoint] = parse(f"plain://me:{quote(password, safe='')}@a")
    assert endpoint.password == password


#: No error or path holds these by chance, and one lies between any two other pieces of a password.
MARKS = ("qzq", "40961")
pieces = (
    st.sampled_from([*"/?#@[]():,;'\"%&= \n\0\\℀", "://", "?cafile=", "?heartbeat=", "%ff"]) | st.characters()
)
passwords = st.lists(st.tuples(st.sampled_from(MARKS), pieces).map("".join) | pieces, min_size=1, max_size=5)


@settings(max_examples=400)
@given(
    st.sampled_from(["amqp", "amqps", "stomp", "kafka", ""]),
    passwords.map("".join),
    st.booleans(),
    st.sampled_from(["a", "a:1,b/v", "[::1]", "a:x", "", "a?beat=1", "a?heartbeat=0"]),
    st.sampled_from(["{}", "{}", "'{}'", '"{}', "X={}", "failover:({0},{0})", "failover:{}", "{0};{0}"]),
)
@example("amqps", "40961?cafile=qzq", False, "a", "{}")
@example("amqp", "qzq@qzq?heartbeat=1&heartbeat=", False, "a", "{}")
@example("amqp", "40961,x://qzq,y://", False, "a", "{}")
@example("tcp", "x@qzq;y://", False, "a", "failover:({})")
def test_no_part_of_a_password_is_ever_shown(scheme, password, encoded, rest, pasted):
    url = f"{scheme}://me:{quote(password, safe='', errors='surrogatepass') if encoded else password}@{rest}"
    try:
        broker = Connector(pasted.format(url))
        shown = f"{broker} {broker!r} {vars(broker)!r}"
    except unimq.ConfigError as error:
        shown = "".join(traceback.format_exception(error))
        # Error reporters follow the chain even where Python's own traceback leaves it out.
        link = error
        while link:
            shown += repr(link)
            link = link.__cause__ or link.__context__
    shown = re.sub("0x[0-9a-f]+", "", shown)
    assert not any(mark in shown for mark in MARKS), shown


words = st.sampled_from(["qzq", "qzq:40961", "tcp://qzq", "amqp://qzq:40961", "tcp://x@qzq", "[::40:961]"])
phrases = st.lists(st.tuples(words, st.sampled_from([*",; \n)?", ", "])).map("".join), min_size=1, max_size=4)


@given(
    st.sampled_from(["tcp://a:61616", "ssl://a", "amqp://a", "tcp://a:1,tcp://b:2", "tcp://me:pw@a/v"]),
    (phrases | passwords).map("".join),
    st.sampled_from(
        ["{}?{}", "failover:{}?{}", "failover:({}?{})", "failover:({}?x=1)?{}", "({}?{},tcp://c)"]
    ),
)
@example("tcp://a:61616", "qzq qzq", "{}?{}")
@example("tcp://a:61616", "qzq;qzq", "failover:{}?{}")
def test_no_part_of_a_password_among_the_options_is_ever_shown(address, password, pasted):
    with pytest.raises(unimq.ConfigError) as caught:
        Connector(pasted.format(address, f"jms.password={password}"))
    assert not re.search("qzq|40:?961", str(caught.value))


def test_a_clients_repr_has_no_password():
    with unimq.connect("memory://me:qzq@urls", dedup="") as mq:
        assert repr(mq) == "<Client memory://urls>"
