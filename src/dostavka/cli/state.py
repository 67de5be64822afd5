"""`dostavka state`: what processors remember."""

import json
import shlex
from dataclasses import asdict
from typing import Any

import click
from pydantic_core import to_jsonable_python

from dostavka.cli.common import emit_json, json_option, load_service, say
from dostavka.operations import processors
from dostavka.operations.processors import KeyState

limit_option = click.option("--limit", type=click.IntRange(1, 10_000), default=100, show_default=True)


@click.group()
def state() -> None:
    """Read a processor's state, timers, open windows and late events."""


@state.command("list")
@click.argument("app")
@click.argument("processor")
@click.option("--after", default="", metavar="KEY", help="Begin after this key.")
@limit_option
@json_option
def list_keys(app: str, processor: str, after: str, limit: int, as_json: bool) -> None:
    """List the keys that PROCESSOR remembers, in order."""
    found = processors.key_states(load_service(app), processor, after=after, limit=limit)
    _print(found, as_json)
    if len(found) >= limit:
        say(f"There may be more; go on with --after {shlex.quote(found[-1].key)}", err=True)
    elif not found and not as_json:
        say(f"{processor} remembers no {'further ' if after else ''}keys.")


@state.command()
@click.argument("app")
@click.argument("processor")
@click.argument("key")
@json_option
def show(app: str, processor: str, key: str, as_json: bool) -> None:
    """Show what PROCESSOR remembers of KEY."""
    found = processors.key_state(load_service(app), processor, key)
    if not found:
        raise click.ClickException(f"{processor} remembers nothing of {key!r}; see `dostavka state list`")
    _print(found, as_json)


@state.command()
@click.argument("app")
@click.argument("processor")
@click.option(
    "--after", type=click.IntRange(0, 2**62), default=0, metavar="ENTRY", help="Begin after this entry."
)
@click.option("--key", help="Only this key's.")
@click.option("--clear", is_flag=True, help="Delete the events that are listed.")
@limit_option
@json_option
def late(
    app: str, processor: str, after: int, key: str | None, clear: bool, limit: int, as_json: bool
) -> None:
    """List the events that came after their windows had closed, oldest first."""
    service = load_service(app)
    found = processors.late_events(service, processor, key=key, after=after, limit=limit)
    if as_json:
        emit_json([asdict(one) for one in found])
    else:
        for one in found:
            say(f"{one.entry}  {_text(one.key)}  {one.time.isoformat()}  {_text(one.value)}")
        if not found:
            say(f"{processor} has no late events{'' if key is None else ' of this key'}.")
    if clear:
        processors.forget_late(service, processor, [one.entry for one in found])
    if len(found) == limit:
        say(f"There may be more; go on with --after {found[-1].entry}", err=True)


def _print(found: list[KeyState], as_json: bool) -> None:
    if as_json:
        emit_json([asdict(one) for one in found])
        return
    for one in found:
        say(_text(one.key) + (f" (stage {one.stage})" if one.stage else ""))
        if one.state is not None:
            say(f"  state    {_text(one.state)}")
        if one.expires is not None:
            say(f"  expires  {one.expires.isoformat()}")
        for name, due in one.timers.items():
            fires_at = one.fires_at[name].isoformat(timespec="seconds")
            say(f"  timer    {due.isoformat()}  {_text(name)}  (fires at about {fires_at})")
        for window in one.windows:
            say(f"  window   {window.start.isoformat()} to {window.end.isoformat()}  {_text(window.value)}")
        if one.waiting:
            say(f"  waiting  {one.waiting} to be put in order")


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)
