"""The `unimq` command. Each subcommand's module is imported only when it runs, to keep `--help` quick."""

from typing import Annotated

import typer

from unimq.cli.app import App

app = App(
    help="Messaging that runs on any supported broker by changing a URL.",
    add_completion=False,
    rich_markup_mode=None,
    # Typer's own tracebacks can show local variables, and so a URL's password.
    pretty_exceptions_enable=False,
)


@app.callback()
def main() -> None:
    # Without a callback, Typer would make a lone subcommand the whole program.
    pass


@app.command()
def demo(
    target: Annotated[
        str,
        typer.Argument(
            metavar="BROKER|URL",
            help="A broker to start beside Redis, or the URL of your own. With neither, it runs in memory.",
            show_default=False,
        ),
    ] = "memory",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show fanout, dedup, retries and dead letters.

    Sign-ups go to an SMS group and an e-mail group. The exit code is 1 if one meets the wrong end.
    With a URL, dedup uses UNIMQ_DEDUP_URL if that is set.
    """
    from unimq.cli.demo import run

    run(target, as_json)
