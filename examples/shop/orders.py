"""The shop's handler, which decides whether to take an order."""

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from dostavka import Context, Router

from .contracts import OrderAccepted, PlaceOrder
from .tables import Order, OrderStatus, Product

router = Router()


@router.on(PlaceOrder)
async def place(command: PlaceOrder, ctx: Context[AsyncSession]) -> None:
    price = await ctx.session.scalar(select(Product.cents).filter_by(sku=command.sku))
    if price is None:
        ctx.refuse("no such product")
    cents = price * command.count
    ctx.session.add(Order(id=command.order_id, customer=command.customer, cents=cents))
    ctx.session.add(OrderStatus(order_id=command.order_id, status="accepted"))
    ctx.reply(OrderAccepted(order_id=command.order_id, sku=command.sku, count=command.count, cents=cents))
