"""The audit log keeps every envelope once, as received: dostavka run examples.publishing.audit:service"""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Raw, Service

from .contracts import EDITORIAL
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


# It needs no contracts, so it also keeps types and versions that are added later, in order for each article.
# No check for repeats: the row commits together with the message's receipt.
@service.on_any("material.*", envelope=EDITORIAL, key="articleId")
def keep(message: Raw, ctx: Context) -> None:
    ctx.session.add(Record(event_id=ctx.id, envelope=message.body))
