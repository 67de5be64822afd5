"""What the shop and the workers agree on. A message names a parcel, and never holds its address."""

from typing import Literal

from dostavka import Command, Envelope, Event

# {"message_id": "label-P17-v1", "parcel_id": "P17", "operation": "calculate-label", "operation_version": 1}
OPERATION = Envelope(source="labels", id="message_id", type="operation", version="operation_version")


class CalculateLabel(Command, type="calculate-label", owner="labels", key="parcel_id", envelope=OPERATION):
    message_id: str
    parcel_id: str


class CalculateLabelV2(CalculateLabel, version=2):
    speed: Literal["standard", "express"]


class LabelCalculated(Event, type="label.calculated", key="parcel_id"):
    parcel_id: str
    cents: int
