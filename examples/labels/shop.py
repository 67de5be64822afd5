"""The sender. Ask for a label and wait for the answer: python -m examples.labels.shop P17"""

import sys

from sqlalchemy.orm import Session

from dostavka import Refusal, Service

from .contracts import CalculateLabel, LabelCalculated
from .settings import BROKER_URL, NAMESPACE, engine

service = Service("shop", database=engine, broker=BROKER_URL, namespace=NAMESPACE, publishes=[CalculateLabel])


def ask(parcel_id: str, label_version: int = 1) -> str:
    """The id is the label's business identity, so asking again is harmless, and gives the same answer."""
    command = CalculateLabel(message_id=f"label-{parcel_id}-v{label_version}", parcel_id=parcel_id)
    with Session(engine) as session, session.begin():
        return service.send(session, command)


def answer_to(command_id: str) -> str:
    answer = service.answer(command_id, LabelCalculated, timeout=60)
    return f"refused: {answer.reason}" if isinstance(answer, Refusal) else f"{answer.cents} cents"


if __name__ == "__main__":
    with service.start():
        for command_id in [ask(parcel_id) for parcel_id in sys.argv[1:]]:
            print(f"{command_id}: {answer_to(command_id)}")
