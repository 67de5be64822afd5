"""Seeing and repairing services: the one layer under the command line and the console.

Every function blocks, and returns frozen dataclasses that `pydantic_core.to_jsonable_python` can write.
Advice names the service as APP, for a front end to fill in.
"""

from dostavka.operations.backlogs import Load, OutboxStatus, Process, Status, SubscriptionStatus, status
from dostavka.operations.checkup import Finding, doctor
from dostavka.operations.common import OperationError
from dostavka.operations.contents import Content, content
from dostavka.operations.filling import Filled, end_fill, fill
from dostavka.operations.forgetting import ErasedRows, Erasure, KeptRows, forget
from dostavka.operations.journeys import Caused, Journey, Reception, Step, StoredStep, Trace
from dostavka.operations.letters import (
    ALL,
    DeadGroup,
    DeadLetter,
    DeadLetterDetail,
    Entry,
    FailedMessage,
    RetryingMessage,
    Selection,
    Wording,
    dead_groups,
    dead_letter_details,
    dead_letters,
    retrying,
)
from dostavka.operations.orphans import Leftover, leftovers
from dostavka.operations.outcomes import has_handled, outcome
from dostavka.operations.overview import (
    Flow,
    HeldKey,
    MappedService,
    Point,
    ServiceMap,
    held_keys,
    series,
    service_map,
)
from dostavka.operations.renaming import (
    Plan,
    Renamed,
    Retired,
    plan_rename,
    plan_rename_service,
    plan_retire,
    rename,
    rename_service,
    retire,
)
from dostavka.operations.repairs import (
    Repair,
    RepairInterrupted,
    Resent,
    clear_gap,
    discard,
    discard_retrying,
    pause,
    replay,
    resend,
    resume,
    retry_now,
)
from dostavka.operations.schedules import ScheduleStatus, run_schedule
from dostavka.operations.settling import Settlement, Unsettled, settled
from dostavka.operations.takeover import Progress
from dostavka.operations.tracing import trace
from dostavka.operations.waits import Wait

__all__ = [
    "ALL",
    "Caused",
    "Content",
    "DeadGroup",
    "DeadLetter",
    "DeadLetterDetail",
    "Entry",
    "ErasedRows",
    "Erasure",
    "FailedMessage",
    "Filled",
    "Finding",
    "Flow",
    "HeldKey",
    "Journey",
    "KeptRows",
    "Leftover",
    "Load",
    "MappedService",
    "OperationError",
    "OutboxStatus",
    "Plan",
    "Point",
    "Process",
    "Progress",
    "Reception",
    "Renamed",
    "Repair",
    "RepairInterrupted",
    "Resent",
    "Retired",
    "RetryingMessage",
    "ScheduleStatus",
    "Selection",
    "ServiceMap",
    "Settlement",
    "Status",
    "Step",
    "StoredStep",
    "SubscriptionStatus",
    "Trace",
    "Unsettled",
    "Wait",
    "Wording",
    "clear_gap",
    "content",
    "dead_groups",
    "dead_letter_details",
    "dead_letters",
    "discard",
    "discard_retrying",
    "doctor",
    "end_fill",
    "fill",
    "forget",
    "has_handled",
    "held_keys",
    "leftovers",
    "outcome",
    "pause",
    "plan_rename",
    "plan_rename_service",
    "plan_retire",
    "rename",
    "rename_service",
    "replay",
    "resend",
    "resume",
    "retire",
    "retry_now",
    "retrying",
    "run_schedule",
    "series",
    "service_map",
    "settled",
    "status",
    "trace",
]
