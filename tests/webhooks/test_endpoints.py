import asyncio
import logging

import pytest
from sqlalchemy import create_engine

from dostavka import Event, Service, envelopes, operations
from dostavka.errors import ConfigurationError
from dostavka.webhooks import GitHub, SignatureError, StandardWebhooks, Stripe, WebhookEndpoint
from dostavka.webhooks import asgi as asgi_module
from tests.servers import Proxy
from tests.stacks import ASYNC, Blocking
from tests.waiting import until
from tests.webhooks.clients import asgi, django
from tests.webhooks.senders import (
    NEW_SECRET,
    SECRET,
    from_github,
    from_standard,
    from_stripe,
    signed_by_stripe,
)
from tests.with_django.stack import DJANGO
from tests.world import QUICKLY, record

SENDERS = {
    "standard": (StandardWebhooks, envelopes.standard_webhooks("courier"), from_standard),
    "stripe": (Stripe, envelopes.stripe(), from_stripe),
    "github": (GitHub, envelopes.github(), from_github),
}
POSTGRES = Blocking("postgresql")
both_frameworks = pytest.mark.parametrize("framework", [asgi, django])


def counted(envelope):
    class Counted(Event, type="thing.counted", key="key", envelope=envelope, unknown_fields="ignore"):
        key: str
        n: int

    return Counted


def receiving(world, envelope=SENDERS["stripe"][1], handler=record, **options):
    service = world.service("hooks", **options)
    world.on(service, counted(envelope), retry=QUICKLY)(handler)
    service.setup()
    return service


def thing(n, sign=from_stripe, **options):
    return sign(f"id-{n}", "thing.counted", {"key": "a", "n": n}, **options)


def stored(world, service):
    return world.query(service, "SELECT count(*) FROM dostavka_receipts")[0][0]


@both_frameworks
@pytest.mark.parametrize("sender", SENDERS)
def test_only_a_request_with_a_current_secret_is_stored(world, framework, sender, caplog):
    scheme, envelope, sign = SENDERS[sender]
    service = receiving(world, envelope)
    post = framework(service, scheme([SECRET, NEW_SECRET]), "hooks")

    body, headers = thing(9, sign)
    forged = [(body + b" ", headers), (body, {}), thing(9, sign, secret="whsec_b3RoZXI=")]
    name = next(name for name in headers if "Signature" in name)
    forged += [(body, headers | {name: value}) for value in ("t=,v1=", "v1,", "t=1e9", "=" * 5000)]
    if sender != "github":
        forged += [thing(9, sign, age=400), thing(9, sign, age=-400)]
    if sender == "standard":
        forged.append((body, headers | {"Webhook-Id": "another"}))
    with caplog.at_level(logging.DEBUG, "dostavka"):
        refusals = [post(*request) for request in forged]
    assert {refusal.status_code for refusal in refusals} == {401}
    assert post(body, headers, "GET").status_code == 405
    assert stored(world, service) == 0
    assert SECRET[6:] not in caplog.text + "".join(refusal.text for refusal in refusals)

    for request in (thing(0, sign), thing(1, sign, secret=NEW_SECRET), thing(0, sign)):
        assert post(request[0], request[1] | {"Cookie": "c", "X-Dostavka-Key": "b"}).status_code == 200
    rows = world.query(service, "SELECT id, message_key, properties FROM dostavka_inbox ORDER BY seq")
    assert [row[:2] for row in rows] == [("id-0", "a"), ("id-1", "a")]
    assert not any(word in rows[0][2].lower() for word in (b"signature", b"cookie"))
    assert not service.subscription().queue.bindings


def test_githubs_published_example():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    github, headers = GitHub("It's a Secret to Everybody"), {"x-hub-signature-256": signature}
    assert github.verify(headers, b"Hello, World!") == b"Hello, World!"
    with pytest.raises(SignatureError):
        github.verify({"x-hub-signature-256": signature + "é"}, b"Hello, World!")


@pytest.mark.parametrize("scheme", [StandardWebhooks, Stripe, GitHub])
@pytest.mark.parametrize("secret", [None, "", " ", [], [SECRET, ""], b"bytes"])
def test_a_secret_is_required(scheme, secret):
    with pytest.raises(ConfigurationError, match="needs the secret"):
        scheme(secret)


@pytest.mark.parametrize(
    ("world", "framework"),
    [(Blocking("mysql"), asgi), (ASYNC[0], asgi), (DJANGO[0], django), (DJANGO[2], django)],
    indirect=["world"],
    ids=["mysql", "asyncpg", "django_postgresql", "django_sqlite"],
)
def test_webhooks_get_receipts_order_retries_and_dead_letters(world, framework, monkeypatch):
    def flaky(message, ctx, work):
        record(message, ctx, work)
        if message.n == 0 and ctx.attempt == 1:
            raise ValueError("not yet")

    service = receiving(world, handler=flaky)
    if framework is django:
        from django.db import connections

        monkeypatch.setitem(connections.settings[service.database.alias], "ATOMIC_REQUESTS", True)
    post = framework(service, Stripe(SECRET), "hooks")
    world.start(service)
    for request in (thing(0), thing(1), thing(0), signed_by_stripe("not JSON"), thing(2)):
        assert post(*request).status_code == 200
    world.expect(service, {"a": [0, 1, 2]})
    [letter] = operations.dead_letters(service)
    assert "not valid JSON" in letter.error


@both_frameworks
def test_an_oversized_body_stores_nothing(world, framework):
    service = receiving(world, max_size=1000)
    post = framework(service, Stripe(SECRET), "hooks")
    body = thing(0)[0].decode()
    assert post(*signed_by_stripe(body.ljust(1001))).status_code == 413
    assert stored(world, service) == 0
    assert post(*signed_by_stripe(body.ljust(1000))).status_code == 200


@pytest.mark.parametrize(("headers", "reads"), [([], 11), ([(b"content-length", b"1001")], 0)])
def test_an_endless_body_is_not_read_past_the_limit(world, headers, reads):
    endpoint = WebhookEndpoint(receiving(world, max_size=1000), Stripe(SECRET), subscription="hooks")
    read, sent = [], []

    async def receive():
        read.append(100)
        return {"type": "http.request", "body": bytes(100), "more_body": True}

    async def send(event):
        sent.append(event)

    asyncio.run(endpoint({"type": "http", "method": "POST", "headers": headers}, receive, send))
    assert (sent[0]["status"], len(read)) == (413, reads)


@both_frameworks
@pytest.mark.parametrize("world", [POSTGRES], indirect=True, ids=["postgresql"])
def test_a_database_outage_asks_the_sender_to_retry(world, framework, monkeypatch):
    with Proxy.to(world.url("hooks")) as proxy:
        engine = create_engine(proxy.through(world.url("hooks")))
        world.cleanup.callback(engine.dispose)
        service = receiving(world, database=engine)
        post = framework(service, Stripe(SECRET), "hooks")
        proxy.refuse()
        proxy.cut()
        assert [post(*thing(0)).status_code for _ in range(2)] == [503, 503]
        assert stored(world, service) == 0
        proxy.heal()
        assert post(*thing(0)).status_code == 200
        assert stored(world, service) == 1

        if framework is asgi:
            monkeypatch.setattr(asgi_module, "STORE_SECONDS", 0.2)
            proxy.silence()
            assert post(*thing(1)).status_code == 503
            proxy.heal()
            until(lambda: post(*thing(1)).status_code == 200)
            assert stored(world, service) == 2


def test_a_process_without_the_handlers_or_the_tables_asks_the_sender_to_retry(tmp_path, caplog):
    service = Service("hooks", database=create_engine(f"sqlite:///{tmp_path}/empty.db"))
    post = asgi(service, Stripe(SECRET), "hooks")
    assert post(*thing(0)).status_code == 503
    assert "import the handlers" in caplog.text
    service.on(counted(envelopes.stripe()))(lambda message, ctx: None)
    assert post(*thing(0)).status_code == 503
    assert "dostavka setup" in caplog.text
