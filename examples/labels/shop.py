"""The sender. Ask for a label and wait for the answer: python -m examples.labels.shop P17"""

import sys
import time

from sqlalchemy import select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dostavka import Context, Refusal, Service

from .contracts import CalculateLabel, LabelCalculated
from .settings import BROKER_URL, NAMESPACE, engine

service = Service("shop", database=engine, broker=BROKER_URL, namespace=NAMESPACE, publishes=[CalculateLabel])


class Base(DeclarativeBase):
    pass


class Request(Base):
    __tablename__ = "label_requests"

    command_id: Mapped[str] = mapped_column(primary_key=True)
    answer: Mapped[str | None]


def ask(parcel_id: str, label_version: int = 1) -> str:
    """The id is the label's business identity, so asking again is harmless."""
    command = CalculateLabel(message_id=f"label-{parcel_id}-v{label_version}", parcel_id=parcel_id)
    with Session(engine) as session, session.begin():
        session.merge(Request(command_id=command.message_id))
        return service.send(session, command)


@service.on(LabelCalculated, Refusal)
def note_answer(event: LabelCalculated | Refusal, ctx: Context) -> None:
    answer = f"refused: {event.reason}" if isinstance(event, Refusal) else f"{event.cents} cents"
    ctx.session.execute(update(Request).filter_by(command_id=ctx.command_id).values(answer=answer))


def answer_to(command_id: str) -> str | None:
    with Session(engine) as session:
        return session.scalar(select(Request.answer).filter_by(command_id=command_id))


if __name__ == "__main__":
    with service.start():
        for command_id in [ask(parcel_id) for parcel_id in sys.argv[1:]]:
            while (answer := answer_to(command_id)) is None:
                time.sleep(0.1)
            print(f"{command_id}: {answer}")
