"""All that the two services share. It imports neither framework."""

from dostavka import Command, Event


class OrderPlaced(Event, type="order.placed", key="order_id"):
    order_id: int
    cents: int


class VoidInvoice(Command, type="invoice.void", owner="billing", key="order_id"):
    order_id: int


class InvoiceChanged(Event, type="invoice.changed", key="order_id"):
    order_id: int
    status: str


class ShipOrder(Command, type="order.ship", owner="shop", key="order_id"):
    order_id: int
