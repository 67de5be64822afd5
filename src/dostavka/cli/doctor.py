"""`dostavka doctor`."""

from dataclasses import replace

import click

from dostavka import operations
from dostavka.cli import render
from dostavka.cli.common import emit_json, json_option, load_service


@click.command()
@click.argument("app")
@click.option("--old-transaction", default="60s", metavar="TIME", help="Report transactions open this long.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def doctor(app: str, old_transaction: str, strict: bool, as_json: bool) -> None:
    """Check connections, tables, topology and processes, and name each fix. Changes nothing."""
    seconds = render.seconds(old_transaction, "--old-transaction")
    findings = [
        replace(finding, fix=finding.fix and render.for_app(finding.fix, app))
        for finding in operations.doctor(load_service(app), old_transaction=seconds)
    ]
    if as_json:
        emit_json(findings)
    else:
        for finding in findings:
            render.line(f"{finding.level:<8} {finding.check:<13} {finding.text}")
            if finding.fix:
                render.line(f"fix: {finding.fix}", " " * 23)
    failed = [one for level in ("error", "warning")[: 1 + strict] for one in findings if one.level == level]
    if failed:
        more = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise click.ClickException(render.one_line(f"{failed[0].text}; fix: {failed[0].fix}{more}"))
