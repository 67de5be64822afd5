"""`manage.py dostavka`: every command, for the project's service."""

import argparse
import contextlib
import copy
import re
import sys
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from dostavka.cli import Commands

APP = "dostavka.django:service"
_ADVICE = re.compile(r"`dostavka ([a-z ]+) APP\b")


class _Commands(Commands):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = super().get_command(ctx, cmd_name)
        return command and _without_app(command)


def _without_app(original: click.Command) -> click.Command:
    command = copy.copy(original)
    if isinstance(command, click.Group):
        command.commands = {name: _without_app(one) for name, one in command.commands.items()}
    names = {one.name for one in command.params}
    command.params = [one for one in command.params if one.name not in ("app", "apps")]
    if "apps" in names:
        command.params.append(click.Argument(["apps"], nargs=-1, metavar="[OTHER_APP]..."))

    def callback(**values: Any) -> Any:
        given = {"app": APP} if "app" in names else {"apps": (APP, *values["apps"])}
        return original.callback and original.callback(**values | given)

    if names & {"app", "apps"}:
        command.callback = callback
    return command


class Command(BaseCommand):
    help = "Sets up, runs and inspects the project's Dostavka service."
    requires_system_checks = []  # an operator needs `status` most when something else is broken

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has applied these two by now. All the rest, --help included, is the command's own.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        try:
            self._run(parser.parse_known_args(argv[2:])[1])
        except CommandError as error:
            if isinstance(error.__cause__, click.ClickException):
                error.__cause__.show()
            raise SystemExit(error.returncode) from None

    def handle(self, *args: str, **options: Any) -> None:
        with contextlib.redirect_stdout(options.get("stdout") or sys.stdout):
            self._run(list(args))

    def _run(self, arguments: list[str]) -> None:
        group = _Commands(help=self.help)
        try:
            status = group.main(arguments, "manage.py dostavka", standalone_mode=False)
        except click.ClickException as error:
            vars(error)["message"] = _ADVICE.sub(r"`manage.py dostavka \1", error.message)
            raise CommandError(error.format_message(), returncode=error.exit_code) from error
        except click.Abort:
            status = 1
        if status:
            raise CommandError(f"dostavka ended with status {status}", returncode=status)
