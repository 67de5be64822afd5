"""The audit log keeps every envelope once, as received: dostavka run examples.publishing.audit:service"""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Service

from .contracts import Material, MaterialPublished, MaterialWithdrawn
from .settings import BROKER_URL, NAMESPACE, engine_of

engine = engine_of("audit")
service = Service("audit", database=engine, broker=BROKER_URL, namespace=NAMESPACE)


class Base(DeclarativeBase):
    pass


class Record(Base):
    __tablename__ = "audit"

    number: Mapped[int] = mapped_column(primary_key=True)
    event_id: Mapped[str]
    envelope: Mapped[bytes]


# No check for repeats: the row commits together with the message's receipt.
@service.on(MaterialPublished, MaterialWithdrawn)
def keep(event: Material, ctx: Context) -> None:
    ctx.session.add(Record(event_id=ctx.id, envelope=ctx.body))
