"""The `dostavka` command."""

import importlib
from typing import Any

import click

from dostavka.errors import DostavkaError, printable, summary

# Each command's module is imported only when it is asked for, so `run` does not pay for the console.
COMMANDS = {
    "setup": "setup",
    "run": "run",
    "status": "status",
    "trace": "trace",
    "dead": "dead",
    "retry": "retry",
    "fill": "fill",
    "resend": "resend",
    "rename": "rename",
    "retire": "rename",
    "pause": "pause",
    "resume": "pause",
    "schedule": "schedule",
    "forget": "forget",
    "doctor": "doctor",
    "contracts": "contracts",
    "pipe": "pipe",
    "state": "state",
    "console": "console",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"dostavka.cli.{COMMANDS[cmd_name]}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DostavkaError as error:
            raise click.ClickException(printable(summary(error))) from None


@click.group(cls=Commands)
@click.version_option(package_name="dostavka")
def main() -> None:
    """Reliable messaging between Python services.

    APP is module:attribute, found from the current directory: a service, or a function that returns one.
    """
