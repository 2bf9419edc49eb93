"""Bodies and numbers pass through the commands unchanged."""

import gzip
import json

import pytest
from test_cli_commands import bury, cli, jobs, memory, tail, take, whole  # noqa: F401

from unimq import Outgoing

DECLARED = [
    Outgoing(gzip.compress("实时".encode()), id="1", headers={"content_encoding": "gzip"}),
    Outgoing("实时", id="2", content_type="text/plain; charset=GBK"),
    # These bytes are UTF-8 as well.
    Outgoing("Ã©", id="3", content_type="text/plain; charset=ISO-8859-1"),
    Outgoing(b"as it is", id="4", content_type="text/plain; charset=klingon"),
]
TEXTS = ["实时", "实时", "Ã©", "as it is"]


def test_declared_bodies_are_shown_as_text_and_piped_as_they_are(memory, jobs):  # noqa: F811
    topic = memory.topic("t")
    group = topic.group("g")
    shown = tail("t", "--count", "4", publish=lambda: topic.publish_many(DECLARED)).out
    assert [line.split("  ")[-1] for line in shown.splitlines()] == TEXTS
    bury(group, 4)
    assert all(text in cli("dlq", "show", "t/g", "--all").out for text in TEXTS)
    listed = cli("dlq", "list", "t/g", "--json")
    assert [row["text"] for row in listed.rows] == TEXTS
    assert cli("publish", "--queue", "jobs", "--create", "--json", stdin=listed.out.encode()).code == 0
    assert list(map(whole, take(jobs, 4))) == list(map(whole, group.dead_letters.peek()))


def test_numbers_are_sent_as_they_were_written(jobs):  # noqa: F811
    body = '{"a":[12345678901234567.89,19.90,1e400,100000000000000000000000001],"é":null}'
    line = f'{{"body": {body}, "headers": {{"long": 0.12345678901234567891, "short": 1.50}}}}'
    assert cli("publish", "--queue", "jobs", "--create", "--json", line).code == 0
    [message] = take(jobs, 1)
    assert (message.text, message.content_type) == (body, "application/json")
    assert message.headers == {"long": "0.12345678901234567891", "short": "1.5"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([{"body": 1}], indent=2), "a JSON array"),
        (json.dumps([{"body": 1}]), "a JSON array"),
        (json.dumps({"body": 1}, indent=2), "pretty-printed"),
        ('{"body": [NaN]}', "NaN"),
        ('{"body": 1, "id": 1.5}', "id must be text, not float"),
    ],
)
def test_input_that_is_not_json_lines_is_named(jobs, text, cause):  # noqa: F811
    result = cli("publish", "--queue", "jobs", "--create", "--json", stdin=text.encode())
    assert result.code == 1 and cause in result.err


def test_content_type_is_an_option(jobs):  # noqa: F811
    gbk = "text/plain; charset=GBK"
    assert cli("publish", "--queue", "jobs", "--create", "--content-type", gbk, "实时").code == 0
    [message] = take(jobs, 1)
    assert (message.body, message.content_type) == ("实时".encode("gbk"), gbk)
