"""The warehouse's handlers."""

from sqlalchemy import update
from sqlalchemy.ext.asyncio import AsyncSession

from dostavka import Context, Router

from .contracts import ReleaseStock, ReserveStock, StockCommand, StockReserved
from .tables import Stock, StockMovement

router = Router()


@router.on(ReserveStock)
async def reserve(command: ReserveStock, ctx: Context[AsyncSession]) -> None:
    left = await move(ctx.session, command, -command.count)
    if left is None or left < 0:
        ctx.refuse("sold out")  # which undoes the movement
    ctx.reply(StockReserved(left=left))


@router.on(ReleaseStock)
async def release(command: ReleaseStock, ctx: Context[AsyncSession]) -> None:
    await move(ctx.session, command, command.count)


async def move(session: AsyncSession, command: StockCommand, change: int) -> int | None:
    """Return how many are left, or None if the warehouse has never had this product."""
    session.add(StockMovement(order_id=command.order_id, change=change))
    changed = update(Stock).filter_by(sku=command.sku).values(count=Stock.count + change)
    return await session.scalar(changed.returning(Stock.count))
