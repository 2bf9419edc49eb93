"""Dataclasses and Pydantic models as bodies."""

import enum
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import Secret, SecretBytes, SecretStr

import unimq
from unimq.record import Record
from unimq.testing import Inbox, eventually


class Size(enum.Enum):
    LARGE = "L"


@dataclass
class Line:
    sku: UUID
    price: Decimal
    size: Size


class Order(pydantic.BaseModel):
    placed_at: datetime = pydantic.Field(alias="placedAt")
    lines: list[Line]


SECRET = "confidential"
LINE = Line(UUID(int=7), Decimal("0.10"), Size.LARGE)
ORDER = Order(placedAt=datetime(2026, 1, 2, 3, 4, 5, 6, UTC), lines=[LINE])


@pytest.fixture
def queue():
    with unimq.connect("memory://typed", dedup="") as client:
        queue = client.queue("q")
        yield queue
        queue.delete()


@pytest.mark.parametrize(
    ("value", "kind"), [(ORDER, Order), (LINE, Line), ({"a": [LINE]}, dict[str, list[Line]])]
)
def test_typed_body_comes_back_equal(queue, value, kind):
    queue.publish(value)
    [message] = queue.receive()
    assert (message.json(kind), message.content_type) == (value, "application/json")
    message.ack()


def test_typed_body_is_plain_json_with_exact_decimals(queue):
    queue.publish(ORDER)
    [message] = queue.receive()
    line = {"sku": "00000000-0000-0000-0000-000000000007", "price": "0.10", "size": "L"}
    assert message.json() == {"placedAt": "2026-01-02T03:04:05.000006Z", "lines": [line]}
    message.ack()


@dataclass
class Reading:
    value: float


@pytest.mark.parametrize(
    "bad", [Reading(float("nan")), Reading(object()), iter([1]), {"a": (n for n in [1])}]
)
def test_body_that_json_cannot_hold_is_refused(queue, bad):
    with pytest.raises(unimq.InvalidMessage):
        queue.publish(bad)


@pytest.mark.parametrize(
    ("body", "read", "cause"),
    [
        ({"placedAt": SECRET, "lines": []}, lambda m: m.json(Order), "valid Order: placedAt: "),
        (
            {"placedAt": 0, "lines": [{"sku": SECRET}]},
            lambda m: m.json(Order),
            "lines.0.price: Field required",
        ),
        (SECRET, lambda m: m.json(Order), "Invalid JSON"),
        (SECRET, lambda m: m.json(), "not JSON"),
        (SECRET.encode() + b"\xff", lambda m: m.text, "not UTF-8 at byte 12"),
    ],
)
def test_bad_body_is_rejected_at_once_naming_the_field_but_not_its_value(queue, caplog, body, read, cause):
    queue.consume(inbox := Inbox(read))
    queue.publish(body)
    [letter] = eventually(queue.dead_letters.peek)
    assert (letter.reason, len(inbox.failures)) == ("rejected", 1)
    assert cause in letter.error
    assert SECRET not in letter.error + caplog.text


def test_handler_may_catch_a_bad_body(queue):
    def lenient(message):
        with pytest.raises(ValueError, match="lines"):
            message.json(Order)

    queue.consume(inbox := Inbox(lenient))
    queue.publish({})
    assert inbox.wait(1) and queue.dead_letters.depth() == 0


def test_byte_order_mark_is_ignored(queue):
    queue.publish(b'\xef\xbb\xbf{"value": 1.5}\r\n')
    [message] = queue.receive()
    assert (message.json(), message.json(Reading)) == ({"value": 1.5}, Reading(1.5))
    message.ack()


def parsed(text, kind):
    return unimq.Message(Record("i", text.encode())).json(kind)


@dataclass
class Amounts:
    exact: list[Decimal]
    near: float = 0
    whole: int = 0
    other: Any = None


class Invoice(pydantic.BaseModel, strict=True):
    at: datetime
    amounts: dict[str, Amounts] = pydantic.Field(alias="Amounts")


digits = st.integers(0, 10**30)


@given(st.lists(st.builds("{}.{}{}".format, digits, digits, st.sampled_from(["", "e3", "e310", "E-400"]))))
@example(["12345678901234567.89", "12345678901234567.88"])
def test_decimals_keep_every_digit(numbers):
    text = f'{{"exact": [{", ".join(numbers)}]}}'
    expected = Amounts(list(map(Decimal, numbers)))
    assert parsed(text, Amounts) == expected
    assert parsed(f'{{"at": "2026-01-02T03:04:05Z", "Amounts": {{"a": {text}}}}}', Invoice).amounts == {
        "a": expected
    }


def test_long_numbers_suit_their_fields(queue):
    long, big = "0.12345678901234567891", 10**40 + 1
    text = f'{{"exact": [{long}, {big}], "near": {long}, "whole": {big}, "other": {long}}}'
    amounts = Amounts([Decimal(long), Decimal(big)], float(long), big, float(long))
    assert parsed(text, Amounts) == amounts
    assert parsed("[9007199254740993.0]", list[int]) == [9007199254740993]
    queue.publish(amounts)
    [message] = queue.receive()
    assert message.json(Amounts) == amounts
    message.ack()


class Choices(pydantic.BaseModel, extra="allow", frozen=True):
    price: Decimal
    text: Decimal | str
    numbers: list[Decimal | float]
    word: str | Decimal
    amounts: Amounts


def test_a_long_number_stays_whole_in_a_union_and_changes_no_other_field():
    def read(number):
        text = (
            '{"price": N, "text": "1.5", "numbers": [N, 0.1], "word": N, "more": [N],'
            '"amounts": {"exact": [], "near": N, "other": {"a": N}}}'
        )
        return parsed(text.replace("N", number), Choices)

    long = "0.10000000000000000001"
    choices = read(long)
    exact = {"price": Decimal(long), "word": Decimal(long), "numbers": [Decimal(long), 0.1]}
    assert choices == read("0.1").model_copy(update=exact)
    assert read("9007199254740993.0").numbers == [Decimal(9007199254740993), 0.1]
    assert {type(choices.more[0]), type(choices.amounts.other["a"])} == {float}


def test_a_long_decimal_does_not_loosen_validation():
    long = "0.10000000000000000001"
    with pytest.raises(unimq.InvalidBody, match="whole"):
        parsed(
            f'{{"at": "2026-01-02T03:04:05Z", "Amounts": {{"a": {{"exact": [{long}], "whole": "1"}}}}}}',
            Invoice,
        )
    with pytest.raises(unimq.InvalidBody, match="decimal places"):
        parsed(long, pydantic.condecimal(decimal_places=2))


class Login(pydantic.BaseModel, extra="allow"):
    token: SecretStr | None = pydantic.Field(None, serialization_alias="Token")
    pin: Secret[int] | None = None
    inner: Any = None


class Revealing(Login):
    kept_back: SecretStr = pydantic.Field(SecretStr(SECRET), exclude=True)

    @pydantic.field_serializer("token", "pin", when_used="json-unless-none")
    def reveal(self, secret):
        return secret.get_secret_value()


class Computing(pydantic.BaseModel):
    @pydantic.computed_field
    def key(self) -> SecretBytes:
        return SecretBytes(SECRET.encode())


class Birthday(Secret[str]):
    def _display(self):
        return "****/**/**"


class Person(pydantic.BaseModel):
    born: Birthday


@dataclass
class Settings:
    password: SecretStr


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (Login(token=SECRET), "token"),
        (Login(pin=0), "pin"),
        (Login(more={SecretStr(SECRET)}), "more.0"),
        (Revealing(token=SECRET, inner=[Login(token=SECRET)]), "inner.0.token"),
        ({"users": [Login(), Login(pin=7)]}, "users.1.pin"),
        ({"key": SecretBytes(SECRET.encode())}, "key"),
        (Settings(SecretStr(SECRET)), "password"),
        (Computing(), "key"),
        (Person(born=SECRET), "born"),
    ],
)
def test_secret_is_refused_by_name(queue, body, field):
    with pytest.raises(unimq.InvalidMessage, match=f"field {field} is a secret") as raised:
        queue.publish(body)
    assert SECRET not in str(raised.value)


def test_secret_that_its_model_reveals_or_excludes_is_sent(queue):
    queue.publish(Revealing(token=SECRET, pin=0, inner=["**********", ""]))
    [message] = queue.receive()
    assert message.json() == {"Token": SECRET, "pin": 0, "inner": ["**********", ""]}
    message.ack()


def test_type_checkers_know_the_result(tmp_path, request):
    program = tmp_path / "program.py"
    program.write_text(
        "import unimq\nclass Order: ...\n"
        "def handle(message: unimq.Message) -> None:\n"
        "    reveal_type(message.json(Order))\n    reveal_type(message.json(list[Order]))\n"
    )
    command = [sys.executable, "-m", "mypy", program]
    checked = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=True)
    assert '"program.Order"' in checked.stdout and "list[program.Order]" in checked.stdout
