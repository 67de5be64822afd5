"""The ASGI endpoint and the Django view behind one function: `post(body, headers)` gives the response."""

import types

from starlette.testclient import TestClient

from dostavka.webhooks import WebhookEndpoint
from tests.with_django.stack import configure


def asgi(service, signature, subscription):
    return asgi_client(WebhookEndpoint(service, signature, subscription=subscription), "/")


def asgi_client(app, path):
    return lambda body, headers, method="POST": TestClient(app).request(
        method, path, content=body, headers=headers
    )


def django(service, signature, subscription):
    configure()
    from django.urls import path

    from dostavka.webhooks.django import webhook_view

    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", webhook_view(service, signature, subscription=subscription))]
    return django_client(urls, "/")


def django_client(urls, path):
    from django.test import Client, override_settings

    def post(body, headers, method="POST"):
        middleware = ["django.middleware.csrf.CsrfViewMiddleware"]
        with override_settings(ROOT_URLCONF=urls, MIDDLEWARE=middleware, ALLOWED_HOSTS=["testserver"]):
            client = Client(enforce_csrf_checks=True)
            return client.generic(method, path, body, "application/json", headers=headers)

    return post
