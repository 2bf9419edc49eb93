"""Data goes to stdout, and everything else to stderr. No text can act as a terminal escape."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

#: What a shell reports for a program that SIGPIPE ended.
_CLOSED_PIPE = 141


def show(line: str) -> None:
    try:
        typer.echo(printable(line))
    except OSError as error:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(_CLOSED_PIPE)
        raise


def note(text: str) -> None:
    typer.echo(printable(" ".join(text.split())), err=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def logs_shown() -> Iterator[None]:
    """Warnings go to stderr, unless an application sets logging up for itself."""
    before, logging.lastResort = logging.lastResort, _Lines(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            typer.echo("\n".join(map(printable, self.format(record).split("\n"))), err=True)
        except Exception:
            self.handleError(record)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
