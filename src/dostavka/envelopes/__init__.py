"""Ready-made envelopes for other systems. Each is an ordinary `Envelope`, which `dataclasses.replace` can vary."""

from dostavka.contracts import Parts
from dostavka.envelopes.celery_tasks import celery
from dostavka.envelopes.debezium_records import debezium, debezium_outbox
from dostavka.envelopes.service_buses import masstransit, nservicebus, spring
from dostavka.envelopes.webhook_bodies import github, standard_webhooks, stripe

__all__ = [
    "Parts",
    "celery",
    "debezium",
    "debezium_outbox",
    "github",
    "masstransit",
    "nservicebus",
    "spring",
    "standard_webhooks",
    "stripe",
]
