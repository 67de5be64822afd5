"""Contracts and their wire forms: pure values, no I/O."""

from dostavka.contracts.arrival import ANYONE, Decoded, Identity
from dostavka.contracts.envelope import Envelope, Parts
from dostavka.contracts.keys import bounded, stored_key
from dostavka.contracts.message import Command, Event, Message, Refusal, Spec, spec_of
from dostavka.contracts.raw import Raw
from dostavka.contracts.reader import Reader
from dostavka.contracts.versions import Upcaster
from dostavka.contracts.writer import Encoded, encode

__all__ = [
    "ANYONE",
    "Command",
    "Decoded",
    "Encoded",
    "Envelope",
    "Event",
    "Identity",
    "Message",
    "Parts",
    "Raw",
    "Reader",
    "Refusal",
    "Spec",
    "Upcaster",
    "bounded",
    "encode",
    "spec_of",
    "stored_key",
]
