"""The brokers that a run was asked to use."""

import secrets
import string
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

import pytest

from unimq import ConfigError
from unimq.adapter import adapters, bare_url
from unimq.testing.target import Target

_LONGEST_PREFIX = 16
_LONGEST_GIVEN_PREFIX = 7
_CHOSEN = pytest.StashKey[list[Target]]()


def chosen(config: pytest.Config) -> list[Target]:
    """The command line replaces the ini settings."""
    if _CHOSEN not in config.stash:
        names, given = config.option.unimq_broker, config.option.unimq_url
        if not names and not given:
            names, given = config.getini("unimq_brokers"), config.getini("unimq_urls")
        try:
            config.stash[_CHOSEN] = _to_start(names or ([] if given else ["memory"])) + _running(given)
        except ConfigError as error:
            raise pytest.UsageError(f"unimq: {error}") from None
    return config.stash[_CHOSEN]


def _to_start(names: list[str]) -> list[Target]:
    every = (each for name in names for each in (sorted(adapters()) if name == "all" else [name]))
    return [Target.named(name, "Give a URL as --unimq-url, or one of: all,") for name in dict.fromkeys(every)]


def _running(given: list[str]) -> list[Target]:
    targets: list[Target] = []
    for target in map(Target.at, dict.fromkeys(map(bare_url, given))):
        if len(target.prefix) > _LONGEST_GIVEN_PREFIX:
            raise ConfigError(
                f"each test adds to the URL's prefix, so keep that to {_LONGEST_GIVEN_PREFIX} characters"
            )
        earlier = sum(each.broker == target.broker for each in targets)
        targets.append(replace(target, label=f"{target.broker}-url{earlier + 1 if earlier else ''}"))
    return targets


def isolate(url: str) -> tuple[str, str]:
    """The URL with a prefix that nobody else has, and that prefix. It extends the URL's own."""
    base, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    prefix = options.get("prefix", "t")
    # Not `random`, which test runners seed alike in every worker.
    while len(prefix) < _LONGEST_PREFIX - 1:
        prefix += secrets.choice(string.ascii_lowercase + string.digits)
    options["prefix"] = prefix = f"{prefix}-"
    return f"{base}?{urlencode(options)}", prefix
