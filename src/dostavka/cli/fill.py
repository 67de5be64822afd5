"""`dostavka fill`."""

from collections.abc import Callable

import click

from dostavka import operations
from dostavka.cli import progress, render
from dostavka.cli.common import emit_json, json_option, load, load_service
from dostavka.cli.repairing import yes_option
from dostavka.declarations.signatures import is_async
from dostavka.operations import OperationError


@click.command()
@click.argument("app")
@click.argument("subscription")
@click.option("--from", "producers", multiple=True, metavar="PRODUCER_APP", help="A producer. Name each one.")
@click.option("--since", metavar="TIME", help="From this time: 2026-10-12T09:00:00Z, or 2h or 7d ago.")
@click.option(
    "--rebuild", is_flag=True, help="First forget its receipts and state, so that it handles all again."
)
@click.option(
    "--reset", metavar="MODULE:FUNCTION", help="For --rebuild: empties your tables, once handlers stop."
)
@click.option("--partial", is_flag=True, help="For --rebuild: go on though part of the history has expired.")
@click.option("--timeout", default="60s", metavar="TIME", help="How long to wait for running handlers.")
@click.option(
    "--done", is_flag=True, help="Copy nothing, and let a subscription that waits for history go on."
)
@yes_option
@json_option
def fill(
    app: str,
    subscription: str,
    producers: tuple[str, ...],
    since: str | None,
    rebuild: bool,
    reset: str | None,
    partial: bool,
    timeout: str,
    done: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Give a subscription its producers' history, ahead of its live messages. Repeat it after an interruption."""
    service = load_service(app)
    if done:
        if producers or since or rebuild or reset or partial:
            raise OperationError("--done copies nothing; leave it out, or leave the other options out")
        was_waiting = operations.end_fill(service, subscription, by=render.operator())
        if as_json:
            emit_json({"subscription": subscription, "was_waiting": was_waiting})
        else:
            render.line(f"{subscription} {'goes on' if was_waiting else 'was not waiting for history'}.")
        return

    sources = [load_service(producer) for producer in producers]
    start = None if since is None else render.instant(since, "--since")
    empty_tables = None if reset is None else _plain_function(reset)
    seconds = render.seconds(timeout, "--timeout")
    if rebuild and not yes:
        click.confirm(
            f"Delete the receipts and state of {subscription}, and run its handlers on the whole history again,"
            " with whatever they publish or call?",
            abort=True,
            err=True,
        )
    with progress.bar(f"Filling {subscription}") as show:
        filled = operations.fill(
            service,
            subscription,
            *sources,
            since=start,
            rebuild=rebuild,
            reset=empty_tables,
            partial=partial,
            timeout=seconds,
            progress=show,
            by=render.operator(),
        )
    if as_json:
        emit_json(filled)
        return
    render.line(
        f"The history has {render.plural(filled.messages, 'message')} for {filled.subscription}."
        f" Added {filled.added:,} that it lacked, ahead of its live messages."
    )
    if filled.has_gap:
        advice = f"If that was every producer: `dostavka resume APP {filled.subscription} --gap-filled`"
        render.line(render.for_app(advice, app))


def _plain_function(reference: str) -> Callable[[], object]:
    function: Callable[[], object] = load(reference, "search.tables:empty")
    if not callable(function) or is_async(function):
        raise OperationError(f"--reset {reference} must name a plain function without arguments")
    return function
