"""A webhook's view for Django."""

from collections.abc import Callable

from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt

from dostavka.declarations.declaration import Declaration
from dostavka.webhooks.receiver import NOT_POST, Answer, Receiver, Verified
from dostavka.webhooks.signatures import Signature


def webhook_view(
    service: Declaration, signature: Signature, *, subscription: str
) -> Callable[[HttpRequest], HttpResponse]:
    """A view that stores one sender's webhooks in a subscription's inbox, and answers as `WebhookEndpoint` does.

    The signature is its authentication, so it needs no CSRF token and no login.

    Example:
        ```python
        urlpatterns = [path("webhooks/stripe", webhook_view(service, Stripe(secret), subscription="stripe"))]
        ```

    Args:
        service: The service that handles the webhooks.
        signature: The sender's way of signing, with its secret.
        subscription: The subscription whose handlers get them. Give each sender one of its own.
    """
    receiver = Receiver(service, signature, subscription)

    def answer_to(request: HttpRequest) -> Answer:
        headers = {name.lower(): value for name, value in request.headers.items()}
        if refusal := receiver.refusal(request.method or "", headers):
            return refusal
        verified = receiver.verify(headers, request.read(receiver.max_size + 1))
        return receiver.store(verified) if isinstance(verified, Verified) else verified

    @csrf_exempt
    def webhook(request: HttpRequest) -> HttpResponse:
        answer = answer_to(request)
        headers = {"Allow": "POST"} if answer is NOT_POST else None
        return HttpResponse(answer.text, "text/plain; charset=utf-8", answer.status, headers=headers)

    # Django's own `login_not_required` sets this, and importing it needs the auth app.
    webhook.login_required = False  # type: ignore[attr-defined]
    # The inbox row commits on a connection of its own. On SQLite, a request's transaction would lock that out.
    for alias in connections:
        transaction.non_atomic_requests(alias)(webhook)
    return webhook
