"""How every command ends: 0 for success, 1 for a failure, 2 for bad usage or settings, 130 after Ctrl-C."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from unimq.cli.output import note
from unimq.errors import ConfigError, Error

#: The parser quotes the arguments that it refuses, and one may be a URL.
_CREDENTIALS = re.compile(r"(?<=:).*@", re.DOTALL)


class App(typer.Typer):
    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        with ending():
            sys.exit(super().__call__(*args, **options, standalone_mode=False))


@contextmanager
def ending() -> Iterator[None]:
    """Turns an error into one line and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A message may be in a script that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (Error, OSError) as error:
        _fail(str(error), 2 if isinstance(error, ConfigError) else 1)
    except Exception as error:
        # The parser's errors have no public base class that every version of Typer shares.
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{_CREDENTIALS.sub('***@', error.format_message()).rstrip('.')}. See --help", 2)


def _fail(problem: str, code: int) -> NoReturn:
    note(f"unimq: {problem}")
    sys.exit(code)
