"""`dostavka dead list|show|replay|discard`."""

import json
import sys

import click

from dostavka import operations
from dostavka.cli import render, repairing
from dostavka.cli.common import emit_json, load_service
from dostavka.cli.repairing import required, selecting
from dostavka.operations import ALL, DeadLetterDetail, OperationError, Selection


@click.group()
def dead() -> None:
    """List, show, replay or discard dead letters."""


@dead.command("list")
@selecting
@repairing.limit_option
def list_(app: str, selection: Selection | None, as_json: bool, limit: int | None) -> None:
    """List dead letters, oldest first."""
    found = operations.dead_letters(load_service(app), selection or ALL, limit=limit)
    if as_json:
        emit_json(found)
    elif found:
        repairing.print_table(found)
    else:
        click.echo("No dead letters match." if selection else "No dead letters.")


@dead.command()
@selecting
@click.option("--body", is_flag=True, help="Write only the message's exact bytes, for a file or a pipe.")
def show(app: str, selection: Selection | None, as_json: bool, body: bool) -> None:
    """Show dead letters with their bodies, headers, attempts and tracebacks."""
    found = operations.dead_letter_details(load_service(app), selection or ALL)
    if not found:
        raise OperationError(
            render.for_app("no dead letter matches; `dostavka dead list APP` shows them", app)
        )
    if body and len({letter.body_base64 for letter in found}) > 1:
        raise OperationError(
            f"--body writes one message, and {len(found)} match; give an id and --subscription"
        )
    if body and sys.stdout.isatty():
        render.block(found[0].body_text, "")
    elif body:
        click.echo(found[0].body, nl=False)
    elif as_json:
        emit_json(found)
    else:
        for letter in found:
            _show(letter)


@dead.command()
@selecting
@click.option(
    "--fresh-steps", is_flag=True, help="Make the calls of all their steps again, with the same keys."
)
@click.option("--fresh-step", metavar="NAME", multiple=True, help="Make only this step's call again.")
def replay(
    app: str, selection: Selection | None, as_json: bool, fresh_steps: bool, fresh_step: tuple[str, ...]
) -> None:
    """Give dead letters a fresh set of attempts. Steps that have a stored result are not run again."""
    selection = required(selection, "dead letters to replay")
    done = operations.replay(
        load_service(app), selection, fresh_steps=fresh_steps or fresh_step, by=render.operator()
    )
    repairing.report(done, "Replayed", "dead letter", as_json)
    if done.unreadable:
        first = done.unreadable[0]
        raise OperationError(
            f"{render.plural(len(done.unreadable), 'dead letter')} still cannot be read, such as {first.id}"
            f" ({render.one_line(first.error, 200)}); deploy code that reads it, or use `dostavka dead discard`"
        )
    if not done.changed:
        _point_to_retrying(app, selection, "now")


@dead.command()
@selecting
@repairing.yes_option
def discard(app: str, selection: Selection | None, as_json: bool, yes: bool) -> None:
    """Delete dead letters for good, and let their keys go on."""
    service, selection = load_service(app), required(selection, "dead letters to discard")
    shown = operations.dead_letters(service, selection) if repairing.at_terminal() and not yes else []
    if shown:
        repairing.confirm_discard(shown, "dead letter")
    # What was confirmed is what goes, even if more have died meanwhile.
    done = operations.discard(service, shown or selection, by=render.operator())
    repairing.report(done, "Discarded", "dead letter", as_json)
    if not done.changed:
        _point_to_retrying(app, selection, "discard")


def _point_to_retrying(app: str, selection: Selection, verb: str) -> None:
    """An operator who finds no dead letter may be looking at a message that still has attempts left."""
    if operations.retrying(load_service(app), selection, limit=1):
        advice = f"A message that matches is still retrying; use `dostavka retry {verb} APP` for it."
        click.echo(render.for_app(advice, app), err=True)


def _show(letter: DeadLetterDetail) -> None:
    render.table(
        [
            ("id", letter.id),
            ("subscription", letter.subscription or "(outbox)"),
            ("source", letter.source or None),
            ("type", letter.type or None),
            ("key", f"{letter.key} ({letter.key_space})" if letter.key_space else letter.key),
            ("failed", render.stamp(letter.failed_at)),
            ("attempts", letter.attempts),
            ("reason", letter.reason),
            ("error", letter.error),
            ("raised at", letter.raised_at),
            ("headers", json.dumps(letter.headers, ensure_ascii=False)),
            ("properties", json.dumps(letter.properties, ensure_ascii=False)),
        ]
    )
    click.echo(f"body ({render.plural(len(letter.body), 'byte')}; --body writes them exactly)")
    render.block(letter.body_text, "    ")
    previous = None
    for entry in letter.history:
        render.line(f"{render.stamp(entry.at)}  {entry}")
        if entry.traceback and entry.traceback != previous:
            render.block(previous := entry.traceback, "    ")
    click.echo()
