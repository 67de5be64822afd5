"""`dostavka rename` and `dostavka retire`."""

import click

from dostavka import operations
from dostavka.cli import progress, render
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.cli.repairing import yes_option
from dostavka.operations import OperationError, Plan


@click.command()
@click.argument("app")
@click.argument("old", required=False)
@click.argument("new", required=False)
@click.option(
    "--service", "old_service", metavar="OLD", help="Move a whole service, in place of a subscription."
)
@yes_option
@json_option
def rename(
    app: str, old: str | None, new: str | None, old_service: str | None, yes: bool, as_json: bool
) -> None:
    """Move the messages, receipts and state of a former name to the name that APP has now."""
    service, by = load_service(app), render.operator()
    if old_service is not None and old is None:
        plan = operations.plan_rename_service(service, old_service)
    elif old is not None and old_service is None:
        plan = operations.plan_rename(service, old, new)
    else:
        raise OperationError("give either a subscription's former name, or a service's with --service")
    leftover = plan.leftover
    _show(plan)
    if not yes:
        click.confirm(f"Move it all to {leftover.successor}?", abort=True, err=True)
    with progress.bar(f"Moving {leftover.name}") as show:
        if leftover.kind == "service":
            done = operations.rename_service(service, leftover.name, progress=show, by=by)
        else:
            done = operations.rename(service, leftover.name, leftover.successor, progress=show, by=by)
    if as_json:
        emit_json(done)
        return
    render.line(f"Moved {render.plural(done.rows, 'row')} from {done.old} to {done.new}.")
    if done.handled_twice:
        render.line(f"Both names had handled {render.plural(done.handled_twice, 'message')} before the move.")


@click.command()
@click.argument("app")
@click.argument("subscription")
@yes_option
@json_option
def retire(app: str, subscription: str, yes: bool, as_json: bool) -> None:
    """Delete the queue, bindings and rows of a subscription that no code has. It shows what waits there first."""
    service = load_service(app)
    _show(operations.plan_retire(service, subscription))
    if not yes:
        click.confirm("Delete it all for good?", abort=True, err=True)
    with progress.bar(f"Retiring {subscription}") as show:
        done = operations.retire(service, subscription, progress=show, by=render.operator())
    if as_json:
        emit_json(done)
    else:
        render.line(f"Retired {done.subscription}, with {render.plural(done.messages, 'unhandled message')}.")


def _show(plan: Plan) -> None:
    """On standard error, like the question, so that --json prints only the result."""
    leftover = plan.leftover
    lines = [f"The {leftover.kind} {leftover.name} has {leftover.contents}."]
    if leftover.kind == "subscription":
        lines.append(
            f"It has {render.plural(plan.receipts, 'receipt')} and {render.plural(plan.states, 'row')} of state."
        )
    if plan.clashing_states:
        lines.append(
            f"{leftover.successor} has state of its own for {plan.clashing_states:,} of those rows."
            " That stays, and the old state of those keys is lost until a rebuild."
        )
    for line in lines:
        click.echo(render.one_line(line), err=True)
