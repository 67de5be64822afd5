"""The worker's next release, which has learnt version 2: dostavka run examples.labels.worker_v2:service"""

from dostavka import Context

from .contracts import CalculateLabelV2
from .worker import calculate, service


@service.on(CalculateLabelV2)
def calculate_v2(command: CalculateLabelV2, ctx: Context) -> None:
    calculate(command, ctx, surcharge=500 if command.speed == "express" else 0)
