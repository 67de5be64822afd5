"""Webhooks in: check the signature, store the body in the inbox, and only then answer 2xx."""

from dostavka.webhooks.asgi import WebhookEndpoint
from dostavka.webhooks.signatures import GitHub, Signature, SignatureError, StandardWebhooks, Stripe

__all__ = ["GitHub", "Signature", "SignatureError", "StandardWebhooks", "Stripe", "WebhookEndpoint"]
