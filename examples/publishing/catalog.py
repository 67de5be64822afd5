"""The catalog keeps what readers may see: dostavka run examples.publishing.catalog:service"""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Service

from .contracts import Material, MaterialPublished, MaterialWithdrawn
from .settings import BROKER_URL, NAMESPACE, engine_of

engine = engine_of("catalog")
service = Service("catalog", database=engine, broker=BROKER_URL, namespace=NAMESPACE)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "catalog"

    article_id: Mapped[str] = mapped_column(primary_key=True)
    revision: Mapped[int]
    visible: Mapped[bool]
    title: Mapped[str]
    url: Mapped[str]


# revision= skips an event that is no newer than one already handled, whoever sent it and whenever.
@service.on(MaterialPublished, MaterialWithdrawn, revision="revision")
def update_entry(event: Material, ctx: Context) -> None:
    ctx.session.merge(Entry(visible=isinstance(event, MaterialPublished), **event.model_dump()))
