"""A progress bar for the commands that go through many rows."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from dostavka.operations import Progress


@contextmanager
def bar(label: str) -> Iterator[Progress]:
    """It is drawn on standard error, and only at a terminal. A new total begins a new bar."""
    current: Any = None

    with ExitStack() as drawing:

        def show(done: int, total: int) -> None:
            nonlocal current
            if not total or not sys.stderr.isatty():
                return
            if current is None or current.length != total:
                drawing.close()
                current = drawing.enter_context(
                    click.progressbar(
                        length=total, label=label, show_pos=True, show_percent=True, file=sys.stderr
                    )
                )
            current.update(done - current.pos)

        yield show
