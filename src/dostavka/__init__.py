"""Reliable messaging between Python services: one transaction in, one effect out, in order per key."""

from dostavka.contracts import Command, Envelope, Event, Raw, Refusal
from dostavka.declarations.context import Context
from dostavka.declarations.declaration import Retention
from dostavka.declarations.hooks import Publication
from dostavka.declarations.limit import Limit
from dostavka.declarations.retry import Retry
from dostavka.errors import DostavkaError, Reject, RetryAfter
from dostavka.integrations.sqlalchemy.hook import RecordsEvents
from dostavka.router import Router
from dostavka.runtime.runtime import Health, Runtime
from dostavka.service import Service

__all__ = [
    "Command",
    "Context",
    "DostavkaError",
    "Envelope",
    "Event",
    "Health",
    "Limit",
    "Publication",
    "Raw",
    "RecordsEvents",
    "Refusal",
    "Reject",
    "Retention",
    "Retry",
    "RetryAfter",
    "Router",
    "Runtime",
    "Service",
]
