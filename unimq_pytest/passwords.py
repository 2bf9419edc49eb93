"""Keeping the passwords of the user's URLs out of reports, where pytest shows arguments and locals."""

import re

import pytest

_PASSWORD = re.compile(r"://[^:/]*:(.+)@")


def hide(report: pytest.TestReport, urls: list[str]) -> None:
    for password in (match[1] for url in urls if (match := _PASSWORD.search(url))):
        if report.failed and (masked := _mask(text := str(report.longrepr), password)) != text:
            report.longrepr = masked
        report.sections = [(title, _mask(text, password)) for title, text in report.sections]


def _mask(text: str, password: str) -> str:
    text = text.replace(f":{password}@", ":***@")
    # pytest shortens a long value by cutting out its middle, which can leave either end of a password.
    for size in range(len(password), 0, -1):
        text = text.replace(f":{password[:size]}...", ":...").replace(f"...{password[-size:]}@", "...@")
    return text
