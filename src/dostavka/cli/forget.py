"""`dostavka forget`."""

from collections.abc import Callable
from functools import partial

import click

from dostavka import operations
from dostavka.cli import render, repairing
from dostavka.cli.common import emit_json, json_option, load_service
from dostavka.operations import Erasure, OperationError


class Incomplete(click.ClickException):
    exit_code = 3


@click.command()
@click.argument("key")
@click.argument("apps", metavar="APP...", nargs=-1, required=True)
@click.option(
    "--key-space",
    "key_spaces",
    multiple=True,
    help="Match the key only in this key space; - stands for none.",
)
@click.option("--key-only", is_flag=True, help="Leave rows of other keys that mention this one.")
@click.option(
    "--drop-unhandled", is_flag=True, help="Also delete unsent, delayed, waiting and dead messages."
)
@click.option("--dry-run", is_flag=True, help="Only show what would be erased.")
@repairing.yes_option
@json_option
def forget(
    key: str,
    apps: tuple[str, ...],
    key_spaces: tuple[str, ...],
    key_only: bool,
    drop_unhandled: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Erase one person's messages, errors, state and key. Exits with 3 if something had to be kept."""
    erase = partial(
        operations.forget,
        key,
        *map(load_service, apps),
        key_spaces=[None if space == "-" else space for space in key_spaces] or None,
        key_only=key_only,
        drop_unhandled=drop_unhandled,
        by=render.operator(),
    )
    if yes or dry_run:
        done = erase(dry_run=dry_run)
    elif as_json:
        raise OperationError("--json cannot ask for confirmation; add --dry-run to look, or --yes to erase")
    else:
        done = _erase_if_confirmed(erase)
    if as_json:
        emit_json(done)
    else:
        _show(done, *(("Would erase", "Would keep") if dry_run else ("Erased", "Kept")))
        click.echo("Out of reach:")
        for place in done.out_of_reach:
            render.line(place, "  ")
    if done.kept and not dry_run:
        kept = render.plural(sum(rows.count for rows in done.kept), "row")
        raise Incomplete(render.one_line(f"{kept} had to be kept; {done.kept[0].fix}"))


def _erase_if_confirmed(erase: Callable[..., Erasure]) -> Erasure:
    planned = erase(dry_run=True)
    if not planned.erased:
        return planned
    _show(planned, "Would erase", "Would keep")
    click.confirm("Erase this for good?", abort=True)
    return erase(dry_run=False)


def _show(erasure: Erasure, erased: str, kept: str) -> None:
    if any(erasure.key_spaces):
        render.line(f"Key spaces: {', '.join(space or '-' for space in erasure.key_spaces)}")
    click.echo(f"{erased}:" if erasure.erased else "Found nothing to erase.")
    render.table([(rows.service, f"{rows.count:,}", rows.what) for rows in erasure.erased], "  ")
    if erasure.kept:
        click.echo(f"{kept}:")
        render.table(
            [(rows.service, f"{rows.count:,}", f"{rows.what}: {rows.fix}") for rows in erasure.kept], "  "
        )
    if not erasure.searched_text:
        click.echo("Rows of other keys were not searched for mentions of this one.")
