from dostavka import Context
from dostavka.django import service
from examples.stacks.billing.models import Invoice
from examples.stacks.contracts import OrderPlaced, VoidInvoice


@service.on(OrderPlaced)
def issue(event: OrderPlaced, ctx: Context) -> None:
    Invoice(order_id=event.order_id, cents=event.cents).become("open")


@service.on(VoidInvoice)
def void(command: VoidInvoice, ctx: Context) -> None:
    invoice = Invoice.objects.select_for_update().get(order_id=command.order_id)
    if invoice.status != "open":
        ctx.refuse(f"the invoice is {invoice.status} already")
    invoice.become("void")
