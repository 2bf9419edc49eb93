"""Data goes to stdout, and everything else to stderr. No text can act as a terminal escape."""

import typer


def show(line: str) -> None:
    typer.echo(_printable(line))


def note(text: str) -> None:
    typer.echo(_printable(" ".join(text.split())), err=True)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
