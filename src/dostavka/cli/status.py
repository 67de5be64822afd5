"""`dostavka status`."""

import json
from collections.abc import Iterator
from time import sleep
from typing import Any

import click
from pydantic_core import to_jsonable_python

from dostavka import operations
from dostavka.cli import render, schedule
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.errors import DostavkaError, summary
from dostavka.operations import Load, Status, SubscriptionStatus
from dostavka.operations.backlogs import with_exact_ages
from dostavka.operations.common import span

_HEADINGS = ("", "BACKLOG", "AT BROKER", "OLDEST", "RATE/S", "RETRYING", "HELD KEYS", "DEAD", "PROCESSES")


class OverThreshold(click.ClickException):
    exit_code = 3


@click.command()
@click.argument("apps", metavar="APP...", nargs=-1, required=True)
@click.option("--watch", is_flag=True, help="Report again and again, until interrupted.")
@click.option("--interval", default=2.0, type=click.FloatRange(0.1, 86_400), help="Seconds between reports.")
@click.option("--max-age", metavar="TIME", help="Exit with 3 if a message has waited longer: 90s, 5m, 2h.")
@click.option("--max-backlog", type=click.IntRange(0), help="Exit with 3 if a backlog is larger.")
@click.option("--max-dead", type=click.IntRange(0), help="Exit with 3 if there are more dead letters.")
@json_option
def status(
    apps: tuple[str, ...], watch: bool, interval: float, max_age: str | None, as_json: bool, **limits: Any
) -> None:
    """Show backlogs, the oldest waiting age, held keys, dead letters and live processes."""
    services = {app: load_service(app) for app in apps}
    limits["max_age"] = None if max_age is None else render.seconds(max_age, "--max-age")
    while True:
        found, failures = {}, []
        for app, service in services.items():
            try:
                found[app] = operations.status(service, peers=services.values())
            except DostavkaError as error:  # one database that is down must not hide the others
                failures.append(f"{service.name}: {render.for_app(summary(error), app)}")
        producers = [services[app] for app in found]
        found = {app: with_exact_ages(report, services[app], producers) for app, report in found.items()}
        if as_json and watch:
            click.echo(json.dumps(to_jsonable_python(list(found.values()))))
        elif as_json:
            emit_json(list(found.values()))
        else:
            if watch:
                click.clear()
            for app, report in found.items():
                _show(app, report)
        breaches = [breach for report in found.values() for breach in report.breaches(**limits)]
        problems = render.one_line("; ".join(failures + breaches))
        if not watch:
            if problems:
                raise (click.ClickException if failures else OverThreshold)(problems)
            return
        if problems:
            click.echo(problems, err=True)
        try:
            sleep(interval)
        except KeyboardInterrupt:
            return


def _show(app: str, report: Status) -> None:
    render.line(f"{report.service} (namespace {report.namespace}) at {render.stamp(report.at)}")
    rows = [
        _row(f"subscription {one.name}", one, "unknown" if one.queue_problem else one.queued)
        for one in report.subscriptions
    ]
    render.table([_HEADINGS, _row("outbox", report.outbox, None), *rows], "  ")
    if report.schedules:
        schedule.print_table(report.schedules, "  ")
    for process in report.processes:
        roles = [f"relay ({process.relay})"] * bool(process.relay) + list(process.subscriptions)
        silent = "" if process.live else f"; silent for {span(process.silence)}"
        if process.busy:
            silent = f"; busy for {span(process.silence)}, while a transaction has the write lock"
        render.line(f"process {process.pid} on {process.host}: {', '.join(roles)}{silent}", "  ")
    for one in report.subscriptions:
        if one.throttled:
            render.line(f"{one.name} has {render.plural(one.throttled, 'message')} waiting for a limit", "  ")
    for note in _notes(report):
        render.line(f"! {render.for_app(note, app)}", "  ")
    click.echo()


def _row(name: str, load: Load, queued: int | str | None) -> tuple[object, ...]:
    oldest = _oldest(load)
    rate = f"{load.rate:.{1 if load.rate >= 1 or not load.rate else 2}f}"
    return name, load.backlog, queued, oldest, rate, load.retrying, load.held_keys, load.dead, load.processes


def _oldest(load: Load) -> str | None:
    if load.oldest_age is not None:
        return span(load.oldest_age)
    if isinstance(load, SubscriptionStatus) and load.queued_age is not None:
        return f"up to {span(load.queued_age)}"
    return "unknown" if isinstance(load, SubscriptionStatus) and load.queue_problem else None


def _notes(report: Status) -> Iterator[str]:
    outbox = report.outbox
    if outbox.backlog and not outbox.processes:
        yield "no relay is running: `dostavka run APP`"
    if outbox.unrouted:
        yield f"{outbox.unrouted:,} unrouted, kept until a subscriber appears"
    if outbox.scheduled:
        yield f"{outbox.scheduled:,} scheduled for later"
    if dead := outbox.dead + sum(one.dead for one in report.subscriptions):
        yield f"{render.plural(dead, 'dead letter')}: `dostavka dead list APP`"
    for one in report.subscriptions:
        if one.processes and not one.declared:
            yield f"{one.name} has no handlers in this code any more"
        elif one.declared and not one.processes:
            yield f"no process is running {one.name}: `dostavka run APP`"
        if one.stalled_for:
            yield f"{one.name} is stalled: it has work, and has finished none for {span(one.stalled_for)}"
        if one.waiting_advice:
            yield one.waiting_advice
        if one.paused_at:
            yield f"{one.name} is paused since {render.stamp(one.paused_at)}: `dostavka resume APP {one.name}`"
        if one.tripped_at:
            yield f"{one.name} is waiting for a dependency since {render.stamp(one.tripped_at)}, and probes it"
        if one.gap_advice:
            yield f"{one.gap_advice}, then `dostavka resume APP {one.name} --gap-filled`"
        if one.queue_problem:
            yield f"{one.name}: {one.queue_problem}"
        if one.skipped:
            yield f"{one.name} has skipped {render.plural(one.skipped, 'stale event')}"
        if one.dropped:
            yield f"{one.name} has skipped {render.plural(one.dropped, 'message')} of other types"
    for leftover in report.leftovers:
        yield f"{leftover.text}; {leftover.fix}"
    yield from filter(None, (one.problem for one in report.schedules))
    for process in report.processes:
        for part, problem in process.problems.items() if process.live else ():
            yield f"process {process.pid}, {part}: {problem}"
