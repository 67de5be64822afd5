"""Seeing and repairing services: the one layer under the command line and the console.

Every function blocks, and returns frozen dataclasses that `pydantic_core.to_jsonable_python` can write.
Advice names the service as APP, for a front end to fill in.
"""

from dostavka.operations.backlogs import Load, OutboxStatus, Process, Status, SubscriptionStatus, status
from dostavka.operations.common import OperationError
from dostavka.operations.letters import (
    ALL,
    DeadGroup,
    DeadLetter,
    DeadLetterDetail,
    Entry,
    Selection,
    dead_groups,
    dead_letter_details,
    dead_letters,
)
from dostavka.operations.repairs import Repair, Resent, clear_gap, discard, pause, replay, resend, resume

__all__ = [
    "ALL",
    "DeadGroup",
    "DeadLetter",
    "DeadLetterDetail",
    "Entry",
    "Load",
    "OperationError",
    "OutboxStatus",
    "Process",
    "Repair",
    "Resent",
    "Selection",
    "Status",
    "SubscriptionStatus",
    "clear_gap",
    "dead_groups",
    "dead_letter_details",
    "dead_letters",
    "discard",
    "pause",
    "replay",
    "resend",
    "resume",
    "status",
]
