"""`dostavka resend`."""

import click

from dostavka import operations
from dostavka.cli import progress, render
from dostavka.cli.common import emit_json, json_option, load_service


@click.command()
@click.argument("app")
@click.option("--to", required=True, metavar="SUBSCRIPTION", help="The one subscription that gets them.")
@click.option("--since", metavar="TIME", help="From this time: 2026-10-12T09:00:00Z, or 2h or 7d ago.")
@click.option("--until", metavar="TIME", help="Up to this time.")
@click.option(
    "--first-fill", is_flag=True, help="It is new, so it may take messages older than its receipts."
)
@json_option
def resend(app: str, to: str, since: str | None, until: str | None, first_fill: bool, as_json: bool) -> None:
    """Deliver what APP has sent again, to one subscription. Its receipts absorb the repeats.

    They follow its live messages, unless it waits for history. `dostavka fill` puts them first.
    """
    with progress.bar("Resending") as show:
        done = operations.resend(
            load_service(app),
            to,
            since=None if since is None else render.instant(since, "--since"),
            until=None if until is None else render.instant(until, "--until"),
            first_fill=first_fill,
            progress=show,
            by=render.operator(),
        )
    if as_json:
        emit_json(done)
    elif done.messages:
        render.line(
            f"Queued {render.plural(done.messages, 'message')} for {done.subscription};"
            f" the relay of {done.service} sends them."
        )
    else:
        render.line(f"The history of {done.service} holds no messages in that range.")
