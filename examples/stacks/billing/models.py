from django.db import models

from dostavka.django.models import RecordsEvents
from examples.stacks.contracts import InvoiceChanged, ShipOrder


class Invoice(RecordsEvents):
    order_id = models.BigIntegerField(primary_key=True)
    cents = models.IntegerField()
    status = models.CharField(max_length=10)

    def become(self, status: str) -> None:
        self.status = status
        self.record(InvoiceChanged(order_id=self.order_id, status=status))
        if status == "paid":
            self.record(ShipOrder(order_id=self.order_id))
        self.save()
