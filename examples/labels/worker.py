"""A label worker. Run as many as you like: dostavka run examples.labels.worker:service"""

import os

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Service

from .contracts import CalculateLabel, LabelCalculated
from .settings import BROKER_URL, NAMESPACE, engine

service = Service(
    "labels", database=engine, broker=BROKER_URL, namespace=NAMESPACE, publishes=[LabelCalculated]
)


class Base(DeclarativeBase):
    pass


class Parcel(Base):
    __tablename__ = "parcels"

    id: Mapped[str] = mapped_column(primary_key=True)
    address: Mapped[str]
    grams: Mapped[int]


class Label(Base):
    __tablename__ = "labels"

    number: Mapped[int] = mapped_column(primary_key=True)
    command_id: Mapped[str]
    text: Mapped[str]
    worker: Mapped[int] = mapped_column(default=os.getpid)


# No check for repeats: a message_id that has been seen never reaches the handler.
@service.on(CalculateLabel)
def calculate(command: CalculateLabel, ctx: Context, surcharge: int = 0) -> None:
    parcel = ctx.session.get(Parcel, command.parcel_id)
    if parcel is None:
        ctx.refuse("unknown parcel")
    if parcel.grams > 30_000:
        ctx.refuse("heavier than 30 kg")
    cents = 400 + parcel.grams // 10 + surcharge
    ctx.session.add(Label(command_id=ctx.id, text=f"{parcel.address}\nPostage: {cents / 100:.2f}"))
    ctx.reply(LabelCalculated(parcel_id=parcel.id, cents=cents))
