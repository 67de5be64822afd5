"""RabbitMQ 4.3 takes back only the overdue deliveries, and leaves the consumer the rest."""

import time

import pytest

from dostavka import operations
from tests.faults.checks import drained
from tests.servers import RabbitMQ43
from tests.world import steps


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_a_consumer_timeout_under_a_full_inbox_reorders_nothing(new_world):
    with RabbitMQ43() as server:
        world = new_world(server.url)
        server.ctl("set_policy", "short", ".*", '{"consumer-timeout": 3000}', "--apply-to", "quorum_queues")
        with world.cleanup:
            shop = world.service("shop")
            instances = [world.subscriber(backlog=100) for _ in range(2)]
            instances[0].setup()
            operations.pause(instances[0])
            world.start(*instances, shop)
            # In bursts, so that only the first deliveries are overdue when the timeout strikes.
            for start in range(0, 40, 10):
                world.publish(shop, *steps(keys=100, each=10, start=start)[0])
                drained(world, shop, "outbox")
                time.sleep(1)  # the length of the pause is the fault

            operations.resume(instances[0])

            world.expect(instances[0], steps(keys=100, each=40)[1])
