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


@app.command()
def move(
    addresses: Annotated[
        list[str],
        typer.Argument(metavar="ADDRESS...", help="`jobs` for a queue, `signups/sms` for a group."),
    ],
    source_url: Annotated[
        str, typer.Option("--from", envvar="UNIMQ_URL", metavar="URL", help="The old broker.")
    ],
    target_url: Annotated[str, typer.Option("--to", metavar="URL", help="The new broker.")],
    follow: Annotated[bool, typer.Option("--follow", help="Keep forwarding until a signal.")] = False,
    ordered: Annotated[
        bool | None,
        typer.Option(
            "--ordered/--unordered",
            help="How the sources are ordered, where the old broker cannot tell.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Carry backlogs and dead letters to another broker."""
    from unimq.cli.move import run

    run(addresses, source_url, target_url, follow, ordered, as_json)
