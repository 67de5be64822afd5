"""Keeps a renamed service or subscription from starting afresh beside its own rows.

With `renamed_from=`, the rows and the queue keep their name, so old and new processes share them. The
database remembers that. Code that later comes without it, or with a name that has been given up, is
therefore recognised, and waits for `dostavka rename` to bring it the rows.
"""

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError
from dostavka.store import fills, registry, renames
from dostavka.store.fills import Purpose
from dostavka.store.renames import Name
from dostavka.store.sql import Sql


def check_service(sql: Sql, service: Declaration) -> None:
    """Refuse code that would use other rows than the service's own, or share one queue between subscriptions."""
    _check_own_name(sql, service)
    stored: dict[str, str] = {}
    for one in service.handled:
        if one.stored_name != one.name:
            _check_former_name(sql, service, one)
        if (other := stored.setdefault(one.stored_name, one.name)) != one.name:
            raise ConfigurationError(
                f"the subscriptions {other} and {one.name} would share the queue of {one.stored_name};"
                " a name that renamed_from= gives cannot be in use"
            )


def _check_own_name(sql: Sql, service: Declaration) -> None:
    known = renames.names(sql, "service").get(service.full_name)
    if known is None or known.stored_as == service.full_name:
        return
    old = known.stored_as.removeprefix(f"{service.namespace}.")
    if old == service.name:
        raise ConfigurationError(
            f"`dostavka rename` has moved everything to the name {old}; remove its renamed_from="
        )
    raise ConfigurationError(
        f"the messages of {service.name} are stored under the name {old}; give it renamed_from={old!r},"
        f" or stop all its processes and run `dostavka rename APP --service {old}`"
    )


def _check_former_name(sql: Sql, service: Declaration, subscription: Subscription) -> None:
    name, registered = subscription.name, renames.subscriptions(sql)
    present = registered.get(f"{service.namespace}.{name}")
    if subscription.queue_name not in registered and present and present.service == service.full_name:
        if subscription.stored_name == service.renamed_from:
            fix = f"say so with service.subscription({name!r}, renamed_from={name!r})"
        else:
            fix = "remove its renamed_from="
        raise ConfigurationError(
            f"the rows of {name} have that name, and not {subscription.stored_name}; {fix}"
        )


def register_service(sql: Sql, service: Declaration) -> None:
    check_service(sql, service)
    prefix, names = f"{service.namespace}.", renames.names(sql, "service")
    known = names.get(service.full_name, Name(service.full_name, service.full_name))
    if service.stored_name != service.name:
        renames.record(sql, "service", prefix + service.name, known)
    service.other_names |= {name.removeprefix(prefix) for name, one in names.items() if one == known}
    registry.register_service(sql, service.full_name, service.describe())


def register_subscription(
    sql: Sql, service: Declaration, subscription: Subscription, routes: set[str]
) -> None:
    """A subscription that must wait does so from the commit that creates it."""
    name, prefix = subscription.queue_name, f"{service.namespace}."
    with sql.transaction():
        registered = renames.subscriptions(sql)
        known = renames.names(sql, "subscription").get(name, Name(name, name))
        registry.register_subscription(sql, name, service.full_name, routes)

        if known.stored_as != name:
            holder = registered.get(known.stored_as)
            is_declared_too = any(one.queue_name == known.stored_as for one in service.handled)
            if holder is not None and holder.service == service.full_name and not is_declared_too:
                fills.begin(sql, name, Purpose.RENAME, origin=known.stored_as)
            elif name not in fills.being_renamed(sql):
                known = Name(name, name)  # the name has been given to another subscription
                renames.record(sql, "subscription", name, known)
        if name not in registered and subscription.waits_for_history:
            fills.begin(sql, name, Purpose.NEW, live_since=0.0)
        if subscription.stored_name != subscription.name:
            renames.record(sql, "subscription", prefix + subscription.name, known)
    subscription.first_name = known.first.removeprefix(prefix)
