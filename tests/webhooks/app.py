"""A web application that stores Standard Webhooks and handles them in the same process."""

import os

from sqlalchemy import create_engine, text
from starlette.applications import Starlette
from starlette.routing import Route

from dostavka import Event, Service, envelopes
from dostavka.webhooks import StandardWebhooks, WebhookEndpoint

engine = create_engine(os.environ["DATABASE_URL"])
service = Service("hooks", database=engine, namespace=os.environ["NAMESPACE"])


class Counted(Event, type="thing.counted", key="key", envelope=envelopes.standard_webhooks("courier")):
    key: str
    n: int


@service.on(Counted)
def record(event, ctx):
    statement = "INSERT INTO effects (subscription, effect_key, n) VALUES ('hooks', :key, :n)"
    ctx.session.execute(text(statement), dict(event))


endpoint = WebhookEndpoint(service, StandardWebhooks(os.environ["SECRET"]), subscription="hooks")
app = Starlette(routes=[Route("/", endpoint)], lifespan=service.lifespan)
