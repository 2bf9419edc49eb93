import ast
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
SIGNUP = EXAMPLES / "signup.py"
OUTPUT = {
    "batch_pull": ["stored 5000 clicks"],
    "broadcast": ["first got: clear your cache", "second got: clear your cache"],
    "dead_letters": [
        "lamp: failed at attempt 2 (LookupError: out of stock)",
        "sofa: rejected at attempt 1 (Reject: discontinued)",
        "shipped the lamp",
        "refunded the sofa",
    ],
    "delay_and_ttl": ["handled: at once", "handled: in a second", "expired: too late to matter"],
    "fanout": ["billing got order 1", "billing got order 2", "shipping got order 1", "shipping got order 2"],
    "filters": ["europe got Ben", "honours got Cai"],
    "keys": [
        "*.*.created matched shop.us.created",
        "*.*.created matched user.eu.created",
        "user.# matched user.deleted",
        "user.# matched user.eu.created",
        "user.eu.created matched user.eu.created",
    ],
    "ordering": ["order-1 created(1) paid(2) shipped(1)", "order-2 created(1) paid(1) shipped(1)"],
    "work_queue": [f"resized photo-{number}.jpg" for number in range(4)],
}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"signup"} | {*OUTPUT})
)
def test_example_prints_what_it_should_and_ends(python, name):
    result = python(EXAMPLES / f"{name}.py", UNIMQ_URL="memory://examples")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == OUTPUT[name]


def test_signup_dedups_and_dead_letters_and_exits_cleanly_on_sigterm(run_until_sigterm):
    code = f"""
import runpy, unimq
from unimq.testing.inbox import eventually

def before_sigterm():
    with unimq.connect() as mq:
        for _ in range(2):
            mq.topic("signups").publish(dict(phone="555-0100", email="ann@example.com"), id="ann")
        mq.topic("signups").publish(dict())
        for group in ("sms", "email"):
            eventually(mq.dead_letters("signups/" + group).depth)

runpy.run_path({str(SIGNUP)!r}, run_name="__main__")
"""
    result = run_until_sigterm(code, UNIMQ_URL="memory://signup", UNIMQ_DEDUP_URL="memory://signup")
    assert result.returncode == 0, result.stderr
    # The two handlers print at once, so a line's end may come after the other line.
    sms, email = "SMS to 555-0100", "e-mail to ann@example.com"
    assert result.stdout.replace("\n", "") in (sms + email, email + sms)


def test_signup_has_at_most_ten_lines_beside_its_handlers():
    source = SIGNUP.read_text()
    for node in ast.parse(SIGNUP.read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name in ("send_sms", "send_email"):
            source = source.replace(ast.get_source_segment(SIGNUP.read_text(), node), "")
    assert len([line for line in source.splitlines() if line.strip()]) <= 10
