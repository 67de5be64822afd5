"""A system of 12 services and 40 types, whose names differ only near their ends."""

import types
from collections import defaultdict

from dostavka import Event, Service

SERVICES = (
    "storefront",
    "order-management",
    "payments",
    "warehouse-fulfilment-europe-north",
    "warehouse-fulfilment-europe-south",
    "shipping",
    "customer-accounts",
    "returns",
    "catalog",
    "notifications",
    "search-indexing",
    "analytics",
)
_SUBJECTS = (
    "storefront.basket",
    "orders.customer_order",
    "payments.card_authorisation",
    "warehouse.fulfilment.picking_list.europe_north",
    "warehouse.fulfilment.picking_list.europe_south",
    "shipping.consignment",
    "accounts.customer_profile",
    "returns.merchandise_authorisation",
)
_VERBS = ("created", "confirmed", "amended", "cancelled", "completed")


def _contract(name):
    def fields(namespace):
        namespace.update(__annotations__={"key": str}, __module__=__name__)

    return types.new_class(name.title().replace(".", ""), (Event,), {"type": name, "key": "key"}, fields)


CONTRACTS = [_contract(f"{subject}.{verb}") for subject in _SUBJECTS for verb in _VERBS]


def build(world, handler=lambda event, ctx, work: None):
    """Each of the first eight services sends five types, and each type has two or three subscribers."""
    taken = defaultdict(list)
    for number, contract in enumerate(CONTRACTS):
        producer = number // 5
        for subscriber in {producer + 1, (producer + 2 + number % 5) % 12, 11}:
            taken[subscriber].append(contract)
    # They share a database, because twelve take long to create.
    database = world.cleanup.enter_context(world.stack.database(world.url("all")))
    services = []
    for number, name in enumerate(SERVICES):
        sent = CONTRACTS[number * 5 : number * 5 + 5]
        service = Service(
            name, database=database, broker=world.broker, namespace=world.namespace, publishes=sent
        )
        if taken[number]:
            world.on(service, *taken[number])(handler)
        service.setup()
        services.append(service)
    return services
