"""Ages, lag and the backlog's history all count from when the producer wrote a message."""

import pika

from tests.waiting import until
from tests.world import Step


def test_a_message_tells_the_broker_when_it_was_written_or_fell_due(served):
    shop, catalog = served.service("shop"), served.subscriber()
    shop.setup()
    catalog.setup()
    served.publish(shop, Step(key="written", n=0), Step(key="nonsense", n=0))
    with served.transaction(shop) as work:
        work.publish(Step(key="delayed", n=0), delay=3600)
    served.query(shop, "UPDATE dostavka_outbox SET created_at = 1700000000.7")
    served.query(shop, "UPDATE dostavka_outbox SET created_at = 'NaN' WHERE message_key = 'nonsense'")
    served.query(shop, "UPDATE dostavka_scheduled SET created_at = 1700000000, due_at = 1700003600")
    served.start(shop)
    until(lambda: served.query(shop, "SELECT count(*) FROM dostavka_sent") == [(3,)])

    with pika.BlockingConnection(pika.URLParameters(served.broker)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=3)
        deliveries = channel.consume(catalog.subscription().queue_name)
        stamps = {next(deliveries)[1].timestamp for _ in range(3)}
    assert stamps == {1_700_000_000, None, 1_700_003_600}
