"""`python -m tests.chaos`: the long run."""

import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.faults import KINDS
from tests.chaos.run import Plan, run
from tests.chaos.sabotage import REMOVALS
from tests.servers.chosen import RELEASES
from tests.stacks import STACKS

SOME = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--messages", default=Plan.messages, type=SOME, help="Commit at least this many.")
@click.option("--faults", default=Plan.faults, type=click.IntRange(min=0))
@click.option("--seed", default=Plan.seed, help="Fixes the faults and their places in the traffic.")
@click.option("--stack", default=Plan.stack, type=click.Choice([stack.name for stack in STACKS]))
@click.option("--transport", default=Plan.transport, type=click.Choice(["rabbitmq", "database"]))
@click.option("--rabbitmq", default=Plan.rabbitmq, type=click.Choice(list(RELEASES["rabbitmq"])))
@click.option("--nodes", default=Plan.nodes, type=SOME, help="The size of the broker's cluster.")
@click.option("--relays", default=Plan.relays, type=SOME)
@click.option("--workers", default=Plan.workers, type=SOME, help="How many run at first.")
@click.option("--writers", default=Plan.writers, type=SOME)
@click.option("--keys", default=Plan.keys, type=SOME)
@click.option("--batch", is_flag=True, help="Give one of the two message types a batch handler.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    default=Plan.kinds,
    type=click.Choice(list(KINDS)),
    show_default="the usual",
)
@click.option("--stretch", default=Plan.stretch, help="Multiply the length of every fault.")
@click.option("--sabotage", type=click.Choice(list(REMOVALS)), help="Remove the safeguard against this.")
@click.option("--keep", is_flag=True, help="Keep the logs of a run that passes, too.")
def main(keep, **options):
    """Run writers, relays and workers through random faults, then compare the business tables."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers and processes end too
    folder = Path(tempfile.mkdtemp(prefix="dostavka-chaos-"))
    click.echo(f"Starting the servers. The logs are in {folder}")
    report = run(Plan(**options), folder, click.echo)
    click.echo(str(report))
    if report.passed and not keep:
        shutil.rmtree(folder)
    sys.exit(not report.passed)


main()
