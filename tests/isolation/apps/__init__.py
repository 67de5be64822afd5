"""Applications for child processes. ISOLATION_APP holds the stack and the servers, as JSON."""

import contextlib
import json
import os

from dostavka import Service
from tests.stacks import STACKS

settings = json.loads(os.environ["ISOLATION_APP"])
[stack] = [stack for stack in STACKS if stack.name == settings["stack"]]

_open_until_exit = contextlib.ExitStack()
service = Service(
    "catalog",
    database=_open_until_exit.enter_context(stack.database(settings["url"])),
    broker=settings["broker"],
    namespace=settings["namespace"],
)


def on(contract, **options):
    """Declare `function(message, ctx, work)` as a handler of this stack's kind."""
    return lambda function: service.on(contract, **options)(stack.handler(function))
