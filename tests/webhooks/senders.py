"""Requests as each sender signs them, with its maker's own library where it has one."""

import base64
import hashlib
import hmac
import json
import time
from datetime import UTC, datetime

import standardwebhooks
import stripe

SECRET = "whsec_" + base64.b64encode(b"a secret for these tests").decode()
NEW_SECRET = "whsec_" + base64.b64encode(b"the one that replaces it!").decode()


def from_standard(id, type, data, secret=SECRET, age=0):
    body = json.dumps({"type": type, "timestamp": "2026-11-02T09:00:00Z", "data": data})
    sent = datetime.fromtimestamp(int(time.time()) - age, UTC)
    signature = standardwebhooks.Webhook(secret).sign(id, sent, body)
    headers = {"Webhook-Id": id, "Webhook-Timestamp": str(int(sent.timestamp()))}
    return body.encode(), headers | {"Webhook-Signature": f"v1,b2xk {signature}"}


def from_stripe(id, type, data, secret=SECRET, age=0):
    event = {"id": id, "object": "event", "type": type, "created": 1793610000, "data": {"object": data}}
    return signed_by_stripe(json.dumps(event, indent=2), secret, age)


def signed_by_stripe(body, secret=SECRET, age=0):
    signature = stripe.WebhookSignature.generate_signature_header(body, secret, int(time.time()) - age)
    return body.encode(), {"Stripe-Signature": f"{signature},v0=00"}


def from_github(id, type, data, secret=SECRET, encode=json.dumps):
    event, _, action = type.partition(".")
    body = encode(data | ({"action": action} if action else {})).encode()
    signature = "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    return body, {"X-GitHub-Delivery": id, "X-GitHub-Event": event, "X-Hub-Signature-256": signature}
