"""`dostavka dead list|show|replay|discard`."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import click

from dostavka import operations
from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.operations import ALL, DeadLetter, DeadLetterDetail, OperationError, Repair, Selection

_SELECTORS = (
    click.argument("app"),
    click.argument("ids", metavar="[ID]...", nargs=-1),
    click.option("--id", "more_ids", multiple=True, help="A message id, as an argument is."),
    click.option("--subscription", help="Only this subscription's."),
    click.option("--outbox", is_flag=True, help="Only those that the broker will not take."),
    click.option("--type", help="Only messages of this type."),
    click.option("--key", help="Only messages with this key."),
    click.option("--error", help="Only those whose error contains this text, in any case."),
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
    json_option,
)


def _selecting(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the selectors, and call it with APP and a `Selection`, or None if none was given."""

    @functools.wraps(function)
    def command(
        app: str, ids: tuple[str, ...], more_ids: tuple[str, ...], everything: bool, **options: Any
    ) -> None:
        given = {name: options.pop(name) for name in ("subscription", "outbox", "type", "key", "error")}
        if given["error"] is not None and not given["error"].strip():  # as from an unset shell variable
            raise OperationError(
                "--error is empty, and would match every dead letter; give some text, or use --all"
            )
        selection = Selection(ids=ids + more_ids, **given)
        function(app, selection if everything or selection != ALL else None, **options)

    for option in reversed(_SELECTORS):
        command = option(command)
    return command


def _required(selection: Selection | None, verb: str) -> Selection:
    if selection is None:
        raise OperationError(
            f"say which dead letters to {verb}: give ids, --subscription, --type, --key, --error or --all"
        )
    return selection


@click.group()
def dead() -> None:
    """List, show, replay or discard dead letters."""


@dead.command("list")
@_selecting
@click.option("--limit", type=click.IntRange(1, sys.maxsize), help="List no more than this many.")
def list_(app: str, selection: Selection | None, as_json: bool, limit: int | None) -> None:
    """List dead letters, oldest first."""
    found = operations.dead_letters(load_service(app), selection or ALL, limit=limit)
    if as_json:
        emit_json(found)
    elif found:
        _list(found)
    else:
        click.echo("No dead letters match." if selection else "No dead letters.")


@dead.command()
@_selecting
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
@_selecting
def replay(app: str, selection: Selection | None, as_json: bool) -> None:
    """Give dead letters a fresh set of attempts."""
    done = operations.replay(load_service(app), _required(selection, "replay"), by=render.operator())
    _report(done, "Replayed", as_json)
    if done.unreadable:
        first = done.unreadable[0]
        raise OperationError(
            f"{render.plural(len(done.unreadable), 'dead letter')} still cannot be read, such as {first.id}"
            f" ({render.one_line(first.error, 200)}); deploy code that reads it, or use `dostavka dead discard`"
        )


@dead.command()
@_selecting
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def discard(app: str, selection: Selection | None, as_json: bool, yes: bool) -> None:
    """Delete dead letters for good, and let their keys go on."""
    service, selection = load_service(app), _required(selection, "discard")
    shown = [] if yes or not _at_terminal() else operations.dead_letters(service, selection)
    if shown:
        click.confirm(f"Delete {render.plural(len(shown), 'dead letter')} for good?", abort=True, err=True)
    # What was confirmed is what goes, even if more have died meanwhile.
    _report(operations.discard(service, shown or selection, by=render.operator()), "Discarded", as_json)


def _at_terminal() -> bool:
    return sys.stdin.isatty()


def _report(done: Repair, verb: str, as_json: bool) -> None:
    if as_json:
        emit_json(done)
        return
    if done.changed:
        _list(list(done.changed))
    click.echo(f"{verb} {render.plural(len(done.changed), 'dead letter')}.")


def _list(letters: list[DeadLetter]) -> None:
    rows = [
        (
            one.id,
            one.subscription or "(outbox)",
            render.one_line(one.type or None, 60),
            render.one_line(one.key, 40),
            one.attempts,
            render.stamp(one.failed_at),
            render.one_line(f"{one.reason}: {one.error}", 160),
        )
        for one in letters
    ]
    render.table([("ID", "SUBSCRIPTION", "TYPE", "KEY", "ATTEMPTS", "FAILED", "ERROR"), *rows])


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
