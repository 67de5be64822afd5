"""Docker and Kubernetes do not run here. What can go stale is the commands that their files give."""

import re

import click
import pytest
import yaml

from dostavka.cli import main
from tests.docs import DOCS


def commands_in(node):
    if isinstance(node, list) and node[:1] == ["dostavka"]:
        yield node
    elif isinstance(node, list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from commands_in(child)


@pytest.mark.parametrize("name", ["docker-compose.md", "kubernetes.md"])
def test_the_files_parse_and_their_commands_are_accepted(name):
    blocks = re.findall(r"```yaml\n(.*?)```", (DOCS / "how-to" / name).read_text(), re.DOTALL)
    commands = list(commands_in([yaml.safe_load(block) for block in blocks]))
    assert {command[1] for command in commands} == {"setup", "run"}
    for _, subcommand, *arguments in commands:
        parsed = main.get_command(click.Context(main), subcommand).make_context(subcommand, arguments)
        (app,) = parsed.params["apps"] if subcommand == "run" else [parsed.params["app"]]
        assert app.endswith(":service")
