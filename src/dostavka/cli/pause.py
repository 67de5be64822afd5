"""`dostavka pause` and `dostavka resume`."""

import click

from dostavka import operations
from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option, load_service

_subscriptions = click.argument("subscriptions", metavar="[SUBSCRIPTION]...", nargs=-1)
_more = click.option("--subscription", "more", multiple=True, help="A subscription, as an argument is.")


@click.command()
@click.argument("app")
@_subscriptions
@_more
@json_option
def pause(app: str, subscriptions: tuple[str, ...], more: tuple[str, ...], as_json: bool) -> None:
    """Stop handling in some of a service's subscriptions, or in all. Their messages wait."""
    _report(
        "paused", operations.pause(load_service(app), *subscriptions, *more, by=render.operator()), as_json
    )


@click.command()
@click.argument("app")
@_subscriptions
@_more
@click.option("--gap-filled", is_flag=True, help="Only clear the report of a gap, after `resend`.")
@json_option
def resume(
    app: str, subscriptions: tuple[str, ...], more: tuple[str, ...], gap_filled: bool, as_json: bool
) -> None:
    """Let paused subscriptions go on."""
    change, result = (operations.clear_gap, "cleared") if gap_filled else (operations.resume, "resumed")
    _report(result, change(load_service(app), *subscriptions, *more, by=render.operator()), as_json)


def _report(result: str, names: list[str], as_json: bool) -> None:
    if as_json:
        emit_json({result: names})
    else:
        render.line(f"{result.capitalize()} {', '.join(names)}.")
