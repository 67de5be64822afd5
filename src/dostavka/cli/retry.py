"""`dostavka retry list|now|discard`."""

import click

from dostavka import operations
from dostavka.cli import render, repairing
from dostavka.cli.common import emit_json, load_service
from dostavka.cli.repairing import required, selecting
from dostavka.operations import ALL, Selection


@click.group()
def retry() -> None:
    """List, hurry or discard messages that wait for their next attempt."""


@retry.command("list")
@selecting
@repairing.limit_option
def list_(app: str, selection: Selection | None, as_json: bool, limit: int | None) -> None:
    """List retrying messages, oldest first."""
    found = operations.retrying(load_service(app), selection or ALL, limit=limit)
    if as_json:
        emit_json(found)
    elif found:
        repairing.print_table(found, with_due=True)
    else:
        click.echo("No retrying messages match." if selection else "No retrying messages.")


@retry.command()
@selecting
def now(app: str, selection: Selection | None, as_json: bool) -> None:
    """Make the next attempt of retrying messages due at once."""
    selection = required(selection, "messages to retry")
    done = operations.retry_now(load_service(app), selection, by=render.operator())
    repairing.report(done, "Retried", "message", as_json)


@retry.command()
@selecting
@repairing.yes_option
def discard(app: str, selection: Selection | None, as_json: bool, yes: bool) -> None:
    """Delete retrying messages for good, and let their keys go on."""
    service, selection = load_service(app), required(selection, "retrying messages to discard")
    shown = operations.retrying(service, selection) if repairing.at_terminal() and not yes else []
    if shown:
        repairing.confirm_discard(shown, "retrying message")
    # What was confirmed is what goes, even if more have failed meanwhile.
    done = operations.discard_retrying(service, shown or selection, by=render.operator())
    repairing.report(done, "Discarded", "retrying message", as_json)
