"""`dostavka pipe`: a processor over a file, with no server."""

import json
import os
import stat
import sys
import time
from contextlib import suppress
from typing import IO

import click

from dostavka.cli.common import load, say
from dostavka.contracts.times import parse_time
from dostavka.errors import ConfigurationError
from dostavka.processors import Output, Pipe, Processor, Stream

_DECODER, _ENCODER = json.JSONDecoder(), json.JSONEncoder(check_circular=False)
_RESULTS_AT_ONCE = 200


@click.command()
@click.argument("reference", metavar="MODULE:PROCESSOR")
@click.argument("file", type=click.File("rb"))
@click.option("--until", metavar="TIME", help="Also fire the timers due by then, as in 2026-10-21T12:00:00Z.")
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def pipe(reference: str, file: IO[bytes], until: str | None) -> None:
    """Run a processor over a JSON Lines FILE (- for standard input) and print its results as JSON Lines.

    Its sinks are not written. Bad lines and late events go to standard error, and a bad line makes the
    exit status 1.
    """
    processor = load(reference, "shop.app:pickup_feed")
    if not isinstance(processor, Processor):
        advice = "end its chain with .to(...)" if isinstance(processor, Stream) else "name a processor"
        raise ConfigurationError(f"{reference} is a {type(processor).__name__}; {advice}")
    outputs = Pipe(processor, file, until=None if until is None else parse_time(until, "--until"))
    progress = Progress(file)
    printer = Printer(progress)

    def catch_up() -> None:
        printer.flush()  # the next line may be long in coming
        progress.show(outputs.lines, outputs.bytes)

    outputs.on_block = catch_up
    try:
        for output in outputs:
            printer.print(output)
    finally:
        printer.flush()
    progress.clear()
    if outputs.others and not outputs.handled:
        say(f"No line is of a type that {processor.name} reads ({outputs.others} are of others).", err=True)
    if outputs.unfired:
        say(f"Timers not yet due at the last event: {outputs.unfired}. --until TIME fires them.", err=True)
    if printer.errors:
        raise click.ClickException(
            f"{printer.errors} failed, as listed above; the other lines were processed"
        )


class Progress:
    """One line on standard error, for when that is a terminal."""

    def __init__(self, file: IO[bytes]) -> None:
        self._size: int | None = None
        with suppress(OSError):
            status = os.fstat(file.fileno())
            self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._next = time.monotonic() + 0.2
        self._shown = False
        self._has_terminal = sys.stderr.isatty()

    def show(self, lines: int, read: int) -> None:
        if self._has_terminal and time.monotonic() >= self._next:
            self._next, self._shown = time.monotonic() + 0.2, True
            share = f" ({read / self._size:.0%})" if self._size else ""
            click.echo(f"\r{lines:,} lines{share}\x1b[K", err=True, nl=False)

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            click.echo("\r\x1b[K", err=True, nl=False)


class Printer:
    """Prints results to standard output and the rest to standard error, in the order in which they came.

    Unless a person is watching, results are gathered and written together.
    """

    def __init__(self, progress: Progress) -> None:
        self.errors = 0
        self._progress = progress
        self._on_terminal = sys.stdout.isatty()
        self._results: list[str] = []

    def print(self, output: Output) -> None:
        if output.kind == "result":
            self._results.append(output.data)
            if self._on_terminal or len(self._results) >= _RESULTS_AT_ONCE:
                self.flush()
            return
        self.flush()
        self._progress.clear()
        self.errors += output.kind == "error"
        place = "at the end" if output.line is None else f"line {output.line}"
        say(f"{place}: {'late: ' if output.kind == 'late' else ''}{output.data.rstrip()}", err=True)

    def flush(self) -> None:
        results, self._results = self._results, []
        if not results:
            return
        if self._on_terminal:
            self._progress.clear()
        # Written again in ASCII, so that no character can drive a terminal.
        lines = [_ENCODER.encode(_DECODER.raw_decode(result)[0]) for result in results]
        sys.stdout.write("\n".join(lines) + "\n")
        sys.stdout.flush()
