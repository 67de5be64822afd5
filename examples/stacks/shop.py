"""The shop: FastAPI and async SQLAlchemy. `python -m examples.stacks.shop` creates its table."""

import asyncio
import os

from fastapi import FastAPI, HTTPException
from sqlalchemy import update
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Refusal, Service
from examples.stacks.contracts import InvoiceChanged, OrderPlaced, ShipOrder, VoidInvoice

engine = create_async_engine(os.environ["SHOP_DATABASE_URL"])
Session = async_sessionmaker(engine)
service = Service(
    "shop",
    database=engine,
    broker=os.environ["BROKER_URL"],
    namespace=os.environ.get("DEMO_NAMESPACE", "delivery"),
    publishes=[OrderPlaced, VoidInvoice],
)
app = FastAPI(lifespan=service.lifespan)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    invoice: Mapped[str | None]
    shipped: Mapped[bool] = mapped_column(default=False)
    void_command: Mapped[str | None] = mapped_column(index=True)
    problem: Mapped[str | None]


async def find(session, order_id: int) -> Order:
    if (order := await session.get(Order, order_id)) is None:
        raise HTTPException(404)
    return order


@app.post("/orders")
async def place(cents: int) -> int:
    async with Session.begin() as session:
        session.add(order := Order())
        await session.flush()
        await service.publish(session, OrderPlaced(order_id=order.id, cents=cents))
        return order.id


@app.post("/orders/{order_id}/cancel")
async def cancel(order_id: int) -> None:
    async with Session.begin() as session:
        order = await find(session, order_id)
        order.void_command = await service.send(session, VoidInvoice(order_id=order_id))


@app.get("/orders/{order_id}")
async def show(order_id: int) -> dict:
    async with Session() as session:
        order = await find(session, order_id)
        return {"invoice": order.invoice, "shipped": order.shipped, "problem": order.problem}


@service.on(InvoiceChanged)
async def note_invoice(event: InvoiceChanged, ctx: Context) -> None:
    (await ctx.session.get_one(Order, event.order_id)).invoice = event.status


@service.on(ShipOrder)
async def ship(command: ShipOrder, ctx: Context) -> None:
    (await ctx.session.get_one(Order, command.order_id)).shipped = True


@service.on(Refusal)
async def note_refusal(refusal: Refusal, ctx: Context) -> None:
    await ctx.session.execute(
        update(Order).where(Order.void_command == refusal.command_id).values(problem=refusal.reason)
    )


async def create_tables() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(create_tables())
