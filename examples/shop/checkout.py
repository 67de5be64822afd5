"""The order's saga: reserve the stock, wait for the payment, and give the stock back if none comes."""

from datetime import timedelta
from uuid import UUID

from pydantic import BaseModel

from dostavka import Refusal
from dostavka.processors import Keyed, Processor, source

from .contracts import OrderAccepted, OrderPaid, ReleaseStock, ReserveStock, StockReserved
from .tables import OrderStatus

TIME_TO_PAY = timedelta(minutes=15)


class Checkout(BaseModel):
    """An order that is still open. A finished one has no state."""

    sku: str
    count: int
    is_reserved: bool = False
    is_paid: bool = False


def on_event(event: OrderAccepted | StockReserved | Refusal | OrderPaid, ctx: Keyed[Checkout]) -> None:
    if isinstance(event, OrderAccepted):
        ctx.state = Checkout(sku=event.sku, count=event.count)
        ctx.send(ReserveStock(order_id=event.order_id, sku=event.sku, count=event.count))
    elif ctx.state is None:  # the payment for an order that has ended
        note(ctx, "refund due")
    elif isinstance(event, Refusal):
        note(ctx, "refund due" if ctx.state.is_paid else event.reason)
        ctx.state = None
    elif isinstance(event, StockReserved):
        ctx.state.is_reserved = True
        note(ctx, "awaiting payment")
        ctx.set_timer("payment", after=TIME_TO_PAY)
    else:
        ctx.state.is_paid = True

    # A quick customer pays before the warehouse has answered, so either may come last.
    if ctx.state is not None and ctx.state.is_reserved and ctx.state.is_paid:
        ctx.cancel_timer("payment")
        note(ctx, "paid")
        ctx.state = None


def on_timeout(timer: str, ctx: Keyed[Checkout]) -> None:
    assert ctx.state is not None
    ctx.send(ReleaseStock(order_id=UUID(ctx.key), sku=ctx.state.sku, count=ctx.state.count))
    note(ctx, "expired")
    ctx.state = None


def note(ctx: Keyed[Checkout], status: str) -> None:
    """The row commits with the saga's state and its commands."""
    ctx.session.add(OrderStatus(order_id=UUID(ctx.key), status=status))


def saga() -> Processor:
    events = source("checkout", OrderAccepted, StockReserved, Refusal, OrderPaid)
    return events.stateful(Checkout, on_event, on_timer=on_timeout).to()
