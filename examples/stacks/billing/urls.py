from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from examples.stacks.billing.models import Invoice


@require_POST
@transaction.atomic
def pay(request: HttpRequest, order_id: int) -> JsonResponse:
    invoice = get_object_or_404(Invoice.objects.select_for_update(), order_id=order_id)
    if invoice.status == "open":
        invoice.become("paid")
    return JsonResponse({"status": invoice.status})


urlpatterns = [path("invoices/<int:order_id>/pay", pay)]
