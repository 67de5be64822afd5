"""What the shop and the warehouse agree on. No message has a tenant field: that travels as a header."""

from uuid import UUID

from dostavka import Command, Event


class PlaceOrder(Command, type="order.place", owner="shop", key="order_id"):
    order_id: UUID
    customer: str
    sku: str
    count: int


class OrderAccepted(Event, type="order.accepted", key="order_id"):
    """The reply to `PlaceOrder`. It also starts the order's saga."""

    order_id: UUID
    sku: str
    count: int
    cents: int


class OrderPaid(Event, type="order.paid", key="order_id"):
    order_id: UUID


class StockCommand(Command, owner="warehouse", key="order_id"):
    order_id: UUID
    sku: str
    count: int


class ReserveStock(StockCommand, type="stock.reserve"):
    pass


class ReleaseStock(StockCommand, type="stock.release"):
    pass


class StockReserved(Event, type="stock.reserved"):
    """The reply to `ReserveStock`. Like a `Refusal` it needs no key to find the saga that asked."""

    left: int
