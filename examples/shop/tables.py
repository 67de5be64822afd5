"""The tables. Each has row-level security, so no query in this example names a tenant."""

from uuid import UUID

from sqlalchemy import DDL, event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

# Once a transaction that set it has ended, the setting is empty and not missing.
TENANT = "nullif(current_setting('app.tenant', true), '')"


class Base(DeclarativeBase):
    tenant: Mapped[str] = mapped_column(server_default=text(TENANT), index=True)


class Product(Base):
    __tablename__ = "products"

    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str]
    cents: Mapped[int]


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    customer: Mapped[str]
    cents: Mapped[int]


class OrderStatus(Base):
    """One line of an order's history. The latest is its status."""

    __tablename__ = "order_statuses"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[UUID] = mapped_column(index=True)
    status: Mapped[str]


class Stock(Base):
    __tablename__ = "stock"

    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str]
    count: Mapped[int]


class StockMovement(Base):
    __tablename__ = "stock_movements"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[UUID]
    change: Mapped[int]


for table in Base.metadata.tables.values():
    for statement in (
        "ALTER TABLE %(table)s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        f"CREATE POLICY own_rows ON %(table)s USING (tenant = {TENANT})",
    ):
        event.listen(table, "after_create", DDL(statement))
