"""`dostavka setup`."""

import click

from dostavka import bindings, topology
from dostavka.bindings import Bound
from dostavka.cli.common import emit_json, json_option, load_service, say
from dostavka.store import migrations


@click.command()
@click.argument("app")
@click.option("--sql", "as_sql", is_flag=True, help="Print the DDL and change nothing.")
@click.option(
    "--from-version", default=0, type=click.IntRange(0), help="With --sql: the version that the tables have."
)
@click.option("--take-over", is_flag=True, help="Take the queues from the database that this one replaces.")
@json_option
def setup(app: str, as_sql: bool, from_version: int, take_over: bool, as_json: bool) -> None:
    """Create or upgrade the tables, and declare the topology."""
    service = load_service(app)
    if as_sql:
        statements = migrations.statements(service.database.dialect, from_version)
        if as_json:
            emit_json(statements)
        else:
            say("".join(f"{statement};\n" for statement in statements))
        return
    changes = topology.setup(service, take_over)
    before, version = changes.version_before, len(migrations.STEPS)
    queues = {one.queue.name: one.types for one in service.handled}
    if as_json:
        emit_json(
            {
                "service": service.name,
                "version_before": before,
                "version": version,
                "subscriptions": queues,
                "added": _listed(changes.added),
                "retiring": _listed(changes.retiring),
                "removed": _listed(changes.removed),
            }
        )
        return
    change = "are up to date" if before == version else "are upgraded" if before else "are created"
    say(f"{service.name}: the tables {change} (version {version}) in {service.database}")
    for queue, types in queues.items():
        say(f"{queue} receives {', '.join(types)}")
    # The line above says it all for a subscription whose bindings are all new.
    known = {bound.subscription for bound in bindings.wanted(service) - set(changes.added)}
    for bound in changes.added:
        if bound.subscription in known:
            say(f"{bound.subscription} is now bound to {bound.routing_key}")
    for bound in changes.retiring:
        say(topology.retiring_advice(bound))
    for bound in changes.removed:
        say(f"{bound.subscription} is no longer bound to {bound.routing_key}")


def _listed(changed: list[Bound]) -> list[dict[str, str]]:
    return [{"subscription": bound.subscription, "routing_key": bound.routing_key} for bound in changed]
