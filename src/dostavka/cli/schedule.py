"""`dostavka schedule list|run`."""

from collections.abc import Sequence

import click

from dostavka import operations
from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.operations import ScheduleStatus


@click.group()
def schedule() -> None:
    """List a service's schedules, or run one now."""


@schedule.command("list")
@click.argument("app")
@json_option
def list_(app: str, as_json: bool) -> None:
    """Show each schedule's timing, and its last and next occurrence."""
    found = operations.status(load_service(app), broker_timeout=None).schedules
    if as_json:
        emit_json(found)
    elif found:
        print_table(found)
        for problem in filter(None, (one.problem for one in found)):
            render.line(f"! {problem}")
    else:
        click.echo("No schedules.")


@schedule.command()
@click.argument("app")
@click.argument("name")
@click.option(
    "--at",
    metavar="TIME",
    help="The time that its function gets: 2027-03-01T03:00Z, or 2h for that long ago.",
)
@json_option
def run(app: str, name: str, at: str | None, as_json: bool) -> None:
    """Write a schedule's message now. Its regular occurrences stay as they are."""
    time = None if at is None else render.instant(at, "--at")
    written = operations.run_schedule(load_service(app), name, at=time, by=render.operator())
    if as_json:
        emit_json({"id": written})
    else:
        render.line(f"Wrote the message {written}. `dostavka trace` follows it.")


def print_table(schedules: Sequence[ScheduleStatus], indent: str = "") -> None:
    rows = [
        (
            one.name,
            one.timing,
            one.last_at and render.stamp(one.last_at),
            one.next_at and render.stamp(one.next_at),
            one.change or "",
        )
        for one in schedules
    ]
    render.table([("SCHEDULE", "TIMING", "LAST", "NEXT", ""), *rows], indent)
