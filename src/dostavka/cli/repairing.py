"""What `dostavka dead` and `dostavka retry` share: selecting failed messages, asking, and reporting."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option
from dostavka.operations import ALL, FailedMessage, OperationError, Repair, RetryingMessage, Selection
from dostavka.operations.letters import by_wording

_WORDINGS_SHOWN = 50
_KEYS_SHOWN = 20

limit_option = click.option(
    "--limit", type=click.IntRange(1, sys.maxsize), help="List no more than this many."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")

_SELECTORS = (
    click.argument("app"),
    click.argument("ids", metavar="[ID]...", nargs=-1),
    click.option("--id", "more_ids", multiple=True, help="A message id, as an argument is."),
    click.option("--subscription", help="Only this subscription's."),
    click.option("--outbox", is_flag=True, help="Only those that the broker did not take."),
    click.option("--type", help="Only messages of this type."),
    click.option("--key", help="Only messages with this key."),
    click.option("--error", help="Only those whose error contains this text, in any case."),
    click.option("--all", "everything", is_flag=True, help="Every one."),
    json_option,
)


def selecting(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the selectors, and call it with APP and a `Selection`, or None if none was given."""

    @functools.wraps(function)
    def command(
        app: str, ids: tuple[str, ...], more_ids: tuple[str, ...], everything: bool, **options: Any
    ) -> None:
        given = {name: options.pop(name) for name in ("subscription", "outbox", "type", "key", "error")}
        if given["error"] is not None and not given["error"].strip():  # as from an unset shell variable
            raise OperationError(
                "--error is empty, and would match every message; give some text, or use --all"
            )
        selection = Selection(ids=ids + more_ids, **given)
        function(app, selection if everything or selection != ALL else None, **options)

    for option in reversed(_SELECTORS):
        command = option(command)
    return command


def required(selection: Selection | None, what: str) -> Selection:
    if selection is None:
        raise OperationError(f"say which {what}: give ids, --subscription, --type, --key, --error or --all")
    return selection


def at_terminal() -> bool:
    return sys.stdin.isatty()


def confirm_discard(messages: Sequence[FailedMessage], noun: str) -> None:
    """Show each wording of the error with its count and its keys, and go on only if the operator agrees."""
    wordings = by_wording(messages)
    for alike in wordings[:_WORDINGS_SHOWN]:
        first = alike[0]
        keys = list(dict.fromkeys(render.one_line(message.key) for message in alike))
        shown = ", ".join(keys[:_KEYS_SHOWN])
        if len(keys) > _KEYS_SHOWN:
            shown += f" and {len(keys) - _KEYS_SHOWN:,} more"
        click.echo(f"{len(alike):,} × {render.one_line(first.error, 200)}", err=True)
        place = render.one_line(f"{first.type} in {first.subscription or 'the outbox'}")
        click.echo(f"    {place}; keys: {shown}", err=True)
    if rest := wordings[_WORDINGS_SHOWN:]:
        click.echo(f"and {sum(map(len, rest)):,} with other errors, which `list` shows", err=True)
    click.confirm(f"Delete {render.plural(len(messages), noun)} for good?", abort=True, err=True)


def report(done: Repair[Any], verb: str, noun: str, as_json: bool) -> None:
    if as_json:
        emit_json(done)
        return
    if done.changed:
        print_table(done.changed)
    click.echo(f"{verb} {render.plural(len(done.changed), noun)}.")


def print_table(messages: Sequence[FailedMessage], with_due: bool = False) -> None:
    """The time in each row is that of the failure, or `with_due` that of the next attempt."""
    rows = [
        (
            one.id,
            one.subscription or "(outbox)",
            render.one_line(one.type or None, 60),
            render.one_line(one.key, 40),
            one.attempts,
            _due(one) if with_due else render.stamp(one.failed_at),
            render.one_line(f"{one.reason}: {one.error}", 160),
        )
        for one in messages
    ]
    render.table(
        [("ID", "SUBSCRIPTION", "TYPE", "KEY", "ATTEMPTS", "DUE" if with_due else "FAILED", "ERROR"), *rows]
    )


def _due(message: FailedMessage) -> str:
    due_at = message.due_at if isinstance(message, RetryingMessage) else None
    return render.stamp(due_at) if due_at else "now"
