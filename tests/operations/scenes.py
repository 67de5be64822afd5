"""Situations that several tests start from."""

from dostavka import Retry
from tests.world import Step, record


def fragile(world, retry=Retry(attempts=2, delay=0.01), **options):  # noqa: B008
    """A running shop and catalog. The catalog fails on a step with a note, until `broken` is cleared."""
    shop, catalog, broken = world.service("shop"), world.service("catalog", **options), [True]

    @world.on(catalog, Step, retry=retry)
    def handle(event, ctx, work):
        if event.note and broken:
            raise ValueError(event.note)
        record(event, ctx, work)

    world.start(shop, catalog)
    return shop, catalog, broken
