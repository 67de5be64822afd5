"""`dostavka trace`."""

from typing import Any

import click

from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.operations import Journey, OperationError, Wait
from dostavka.operations.tracing import MAX_LIMIT, trace_pasted

_ENDS = {
    "handled": "done",
    "discarded": "discarded, never handled",
    "not_received": "not received yet",
    "forgotten": "no longer waiting; the record of how it ended is gone",
}


@click.command()
@click.argument("term", metavar="ID")
@click.argument("apps", metavar="APP...", nargs=-1, required=True)
@click.option("--id", "by", flag_value="id", help="ID is a message's id.")
@click.option("--key", "by", flag_value="key", help="ID is a key, in any key space.")
@click.option("--correlation", "by", flag_value="correlation", help="ID is a correlation id.")
@click.option("--limit", default=50, type=click.IntRange(1, MAX_LIMIT), help="Show no more than this many.")
@click.option("--offset", default=0, type=click.IntRange(0, 10**9), help="Skip this many, for a next page.")
@json_option
def trace(term: str, apps: tuple[str, ...], by: Any, limit: int, offset: int, as_json: bool) -> None:
    """Follow messages through services, and say why they wait. ID is a message id, key or correlation id."""
    services = {app: load_service(app) for app in apps}
    found = trace_pasted(term, *services.values(), by=by or None, limit=limit, offset=offset)
    references = {service.name: app for app, service in services.items()}
    if as_json:
        emit_json(found)
    else:
        for journey in found.messages:
            _show(journey, references)
        if found.truncated:
            click.echo(f"More messages match. --offset {offset + limit} shows the next ones.")
    if not found.messages:
        raise OperationError(
            f"no message in {', '.join(references)} matches {term!r}: it was never committed, or its history"
            " has expired; check the spelling, and name its producer too"
        )


def _show(journey: Journey, references: dict[str, str]) -> None:
    facts = {
        "from": journey.source,
        "key": journey.key,
        "in key space": journey.key_space,
        "correlation": journey.correlation_id,
        "caused by": journey.causation_id,
    }
    details = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    render.line(f"{journey.type} {journey.id} ({details})")
    render.table([(render.stamp(step.at, True), step.place, step.text) for step in journey.timeline], "  ")
    if journey.wait:
        _explain(f"outbox of {journey.producer}", journey.wait, references)
    for one in journey.receptions:
        if one.wait:
            _explain(f"subscription {one.subscription}", one.wait, references)
        else:
            render.line(
                f"subscription {one.subscription}: {'refused' if one.was_refused else _ENDS[one.state]}", "  "
            )
    if journey.confirmed_at and not journey.receptions:
        render.line(
            "none of these services subscribes to it; name its subscribers to follow it further", "  "
        )
    click.echo()


def _explain(place: str, wait: Wait, references: dict[str, str]) -> None:
    due = f" (at {render.stamp(wait.due_at)})" if wait.due_at else ""
    render.line(f"{place}: {wait.why}{due}", "  ")
    if wait.fix:
        render.line(f"fix: {render.for_app(wait.fix, references[wait.service])}", "    ")
