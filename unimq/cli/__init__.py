"""The `unimq` command. Each subcommand's module is imported only when it runs, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer

from unimq import ConfigError, Outgoing
from unimq.admin import MAX_BODY
from unimq.cli.app import App
from unimq.cli.options import ADDRESS_HELP, Address, All, Headers, Ids, Json, Url, not_a_url, pairs

app = App(
    help="Messaging that runs on any supported broker by changing a URL.",
    add_completion=False,
    rich_markup_mode=None,
    # Typer's own tracebacks can show local variables, and so a URL's password.
    pretty_exceptions_enable=False,
)
dead_letters = typer.Typer(help="Look at, replay or purge dead letters.", rich_markup_mode=None)
app.add_typer(dead_letters, name="dlq")


@app.command("run")
def run_workers(
    target: Annotated[
        str, typer.Argument(metavar="MODULE:FUNCTION", help="Such as app:setup.", callback=not_a_url)
    ],
    workers: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Use N processes, and replace one that dies."),
    ] = None,
    url: Url = "",
) -> None:
    """Run an application's consumers until a signal.

    The function, sync or async, is given a client. Dedup uses UNIMQ_DEDUP_URL if that is set.
    """
    from unimq.cli.run import run

    run(url, target, workers)


@app.command()
def publish(
    body: Annotated[
        str | None, typer.Argument(metavar="BODY", help="Without it, each line of input is a message.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="Publish to this queue.", callback=not_a_url)
    ] = None,
    topic: Annotated[
        str | None, typer.Option(metavar="NAME", help="Publish to this topic.", callback=not_a_url)
    ] = None,
    file: Annotated[str, typer.Option(metavar="PATH", help="Read this file, or - for stdin.")] = "-",
    as_json: Annotated[
        bool, typer.Option("--json", help="Read JSON Lines, as `tail --json` writes them.")
    ] = False,
    key: Annotated[str, typer.Option(help="The routing key.", show_default=False)] = "",
    headers: Headers = None,
    content_type: Annotated[
        str, typer.Option(metavar="TYPE", help="Text is sent in its charset.", show_default=False)
    ] = "",
    id: Annotated[str | None, typer.Option(help="The ID of BODY.")] = None,
    order_key: Annotated[str | None, typer.Option(help="Messages that share it stay in order.")] = None,
    delay: Annotated[float | None, typer.Option(metavar="SECONDS", help="Deliver no sooner.")] = None,
    ttl: Annotated[float | None, typer.Option(metavar="SECONDS", help="Dead-letter if later.")] = None,
    create: Annotated[bool, typer.Option("--create", help="Create the queue or topic if missing.")] = False,
    ordered: Annotated[bool, typer.Option("--ordered", help="With --create: the queue is ordered.")] = False,
    url: Url = "",
) -> None:
    """Send an argument, or the lines of a file or stdin."""
    from unimq.cli.publish import destination, run

    options = Outgoing("", key=key, headers=pairs(headers), id=id, order_key=order_key, delay=delay, ttl=ttl)
    options.content_type = content_type
    run(url, destination(queue, topic, create, ordered), body, file, as_json, options)


@app.command()
def tail(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", callback=not_a_url)],
    keys: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="PATTERN", help="Such as 'user.*.created'. Repeatable."),
    ] = None,
    headers: Headers = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Such as 'age >= 18'.")] = None,
    count: Annotated[int | None, typer.Option(min=1, metavar="N", help="End after N messages.")] = None,
    as_json: Json = False,
    url: Url = "",
) -> None:
    """Show a topic's live messages, taking none from anyone."""
    from unimq.cli.tail import run

    run(url, topic, keys or None, pairs(headers), where, count, as_json)


@app.command()
def depth(
    addresses: Annotated[
        list[str], typer.Argument(metavar="ADDRESS...", help=ADDRESS_HELP, callback=not_a_url)
    ],
    dead: Annotated[bool, typer.Option("--dead", help="Count the dead letters instead.")] = False,
    as_json: Json = False,
    url: Url = "",
) -> None:
    """Count the messages that wait for a consumer."""
    from unimq.cli.depth import run

    run(url, addresses, dead, as_json)


@dead_letters.command("list")
def list_letters(
    address: Address,
    limit: Annotated[int, typer.Option(metavar="N", help="List at most N.")] = 100,
    as_json: Json = False,
    url: Url = "",
) -> None:
    """List the oldest dead letters, with their causes."""
    from unimq.cli import dlq

    dlq.list_oldest(url, address, limit, as_json)


@dead_letters.command("show")
def show_letters(
    address: Address, ids: Ids = None, everything: All = False, as_json: Json = False, url: Url = ""
) -> None:
    """Show dead letters whole."""
    from unimq.cli import dlq

    dlq.show_whole(url, address, dlq.chosen(ids, everything), as_json)


@dead_letters.command()
def replay(
    address: Address, ids: Ids = None, everything: All = False, as_json: Json = False, url: Url = ""
) -> None:
    """Send dead letters back, to start at attempt 1."""
    from unimq.cli import dlq

    dlq.replay(url, address, dlq.chosen(ids, everything), as_json)


@dead_letters.command()
def purge(
    address: Address,
    ids: Ids = None,
    everything: All = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: Json = False,
    url: Url = "",
) -> None:
    """Remove dead letters for good."""
    from unimq.cli import dlq

    dlq.purge(url, address, dlq.chosen(ids, everything), yes, as_json)


@app.command()
def up(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="SERVER...",
            help="A broker's name, or redis. NAME=FORM replicates it in another way, as in redis=cluster.",
            callback=not_a_url,
        ),
    ],
    replicated: Annotated[bool, typer.Option("--replicated", help="Run each as several nodes.")] = False,
    as_json: Json = False,
) -> None:
    """Start throwaway servers, until Ctrl-C."""
    from unimq.cli.up import run

    run(names, replicated, as_json)


@app.command()
def doctor(
    dedup_url: Annotated[
        str, typer.Option(envvar="UNIMQ_DEDUP_URL", metavar="URL", help="Redis.", show_default=False)
    ] = "",
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: Json = False,
    url: Url = "",
) -> None:
    """Check the broker, Redis and their settings."""
    from unimq.cli.doctor import run

    run(url, dedup_url, strict, as_json)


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
    as_json: Json = False,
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
        typer.Argument(metavar="ADDRESS...", help=ADDRESS_HELP, callback=not_a_url),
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
    as_json: Json = False,
) -> None:
    """Carry backlogs and dead letters to another broker."""
    from unimq.cli.move import run

    run(addresses, source_url, target_url, follow, ordered, as_json)


@app.command("compare")
def compare_brokers(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BROKER|URL]...", help="With none, it starts every real broker."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer messages, rounds and tests.")] = False,
    size: Annotated[int | None, typer.Option(min=16, max=MAX_BODY, help="Bytes a message: 1,024.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=10**8, help="Messages a run: 20,000.")] = None,
    rate: Annotated[int | None, typer.Option(min=1, max=10**6, help="A second, for latency: 500.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Handlers, and threads that publish singly: 1.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Timed rounds: 5.")] = None,
    contract: Annotated[bool, typer.Option(help="Run the contract suite too.")] = True,
    replicated: Annotated[
        bool, typer.Option("--replicated", help="Measure each as several nodes too, and kill its leader.")
    ] = False,
    dedup_url: Annotated[
        str, typer.Option(metavar="URL", help="Use this Redis instead of starting one.", show_default=False)
    ] = "",
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Save the results.")] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a page with charts.")] = None,
    svg: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the main chart.")] = None,
    load: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Report saved results instead.")
    ] = None,
) -> None:
    """Measure brokers side by side."""
    from unimq.cli import compare

    changes = {"size": size, "count": count, "rate": rate, "concurrency": concurrency, "rounds": rounds}
    if load and any([targets, quick, dedup_url, not contract, replicated, *changes.values()]):
        raise ConfigError("--load measures nothing, so it takes only --json, --html and --svg")
    compare.check_outputs(json, html, svg)
    if load:
        comparison = compare.reopen(load, html, svg)
    else:
        comparison = compare.measure(targets or [], dedup_url, quick, contract, replicated, **changes)
    compare.report(comparison, json, html, svg)
    compare.end(comparison, just_measured=not load)
