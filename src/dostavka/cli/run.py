"""`dostavka run`."""

import logging

import click

from dostavka.cli.common import load_service
from dostavka.runtime.process import run_until_signal
from dostavka.runtime.runtime import Only, Runtime


@click.command()
@click.argument("app")
@click.option("--only", type=click.Choice(["relay", "handlers"]), help="Run one half of the service.")
def run(app: str, only: Only) -> None:
    """Relay and handle messages until SIGTERM."""
    service = load_service(app)
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s")
    if not logging.getLogger("dostavka").level:
        logging.getLogger("dostavka").setLevel(logging.INFO)
    run_until_signal(Runtime(service, only))
