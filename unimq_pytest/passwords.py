"""Keeping the passwords of the user's URLs out of reports, where pytest shows arguments and locals."""

import re

import pytest

_PASSWORD = re.compile(r"://[^:/]*(:.+@)")


def hide(report: pytest.TestReport, urls: list[str]) -> None:
    for secret in (match[1] for url in urls if (match := _PASSWORD.search(url))):
        if report.failed and secret in (text := str(report.longrepr)):
            report.longrepr = text.replace(secret, ":***@")
        report.sections = [(title, text.replace(secret, ":***@")) for title, text in report.sections]
