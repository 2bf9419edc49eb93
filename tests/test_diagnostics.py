import pytest
from hypothesis import given
from hypothesis import strategies as st

from unimq.diagnostics import clock_skew, mask_passwords

#: The mark lies at both ends, so that any part which is left shows.
passwords = st.text(st.sampled_from(":/@ \n\\'?#a") | st.characters()).map("qzq{}qzq".format)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("cannot use db://me:pw@host/path", "cannot use db://me:***@host/path"),
        ("Invalid value: 'amqp://:pw@host'", "Invalid value: 'amqp://:***@host'"),
        ("me:pw@host", "me:***@host"),
        ("amqp:/me:pw@host", "amqp:***@host"),
        ("https://token@host", "https:***@host"),
        ("no such user: ann@example.com", "no such user: ann@example.com"),
        ("amqp://host:5672", "amqp://host:5672"),
        (
            "got redis+sentinel://a/s?sentinel_password=p@w:x",
            "got redis+sentinel://a/s?sentinel_password=***",
        ),
    ],
)
def test_what_could_be_a_password_is_hidden(text, masked):
    assert mask_passwords(text) == masked


@given(passwords, st.sampled_from(["amqp://me:", "amqp://m e:", "amqp://m@e:", "me:", "amqp:/me:"]))
def test_no_part_of_any_password_is_left(password, start):
    assert "qzq" not in mask_passwords(f"error: got {start}{password}@host, twice: {start}{password}@host")


@given(passwords)
def test_in_a_long_text_only_the_passwords_of_the_given_urls_are_hidden(password):
    url, rest = f"amqp://me:{password}@host", "\ntest.py:12: in test\n    @fixture"
    assert mask_passwords(url + rest, ["redis://host", url]) == "amqp://me:***@host" + rest


@pytest.mark.parametrize(("shown", "left"), [("u:hun...fix=t", "u:...fix=t"), ("u...er2@a", "u...@a")])
def test_shortened_url_shows_no_part_of_its_password(shown, left):
    assert mask_passwords(shown, ["memory://u:hunter2@a"]) == left


def skew(ahead, there=0.0, back=0.0, resolution=0.001):
    """The clock is read `there` seconds after the question, and `back` seconds before the answer."""
    start = 1_800_000_000.25
    times = iter([start * 1000, (start + there + back) * 1000])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unimq.diagnostics.now_ms", lambda: next(times))
        return clock_skew("it", lambda: (start + there + ahead) // resolution * resolution, resolution)


@given(st.floats(-0.9, 0.9), st.floats(0, 30), st.floats(0, 30), st.sampled_from([0.001, 1]))
def test_slow_answer_or_coarse_clock_is_no_skew(ahead, there, back, resolution):
    assert skew(ahead, there, back, resolution).status == "ok"


@pytest.mark.parametrize(("ahead", "words"), [(90, "90.0 s ahead of"), (-1.5, "1.5 s behind")])
def test_skew_is_given_with_its_size_and_direction(ahead, words):
    finding = skew(ahead)
    assert finding.status == "warning" and finding.detail.startswith(words)


@pytest.mark.parametrize("shown", ["s?sentinel_password=hunter2&lease=1", "_password=hun...x", "re...ter2'"])
def test_password_in_an_option_is_hidden_too(shown):
    masked = mask_passwords(shown, ["redis+sentinel://a/s?sentinel_password=hunter2&lease=1"])
    assert "hun" not in masked and "ter2" not in masked
