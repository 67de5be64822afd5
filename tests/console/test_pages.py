import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
from pydantic import BaseModel
from sqlalchemy import create_engine, event
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from dostavka import Retry, Service, operations
from dostavka.console import Console
from dostavka.console.formats import body_text
from dostavka.intake.arrivals import identify
from dostavka.processors import Call, Tumbling, source
from dostavka.store import inbox, outbox
from dostavka.store.records import Failure, Reason
from tests.console.support import Page, client_of, serving
from tests.operations.scenes import fragile
from tests.processors.support import reading, readings
from tests.stacks import STACKS
from tests.waiting import until
from tests.world import Other, Step, World

HOSTILE = "../<marquee onstart='x'>\"&q=1#%2F+ ?\u202e\n{{7*7}} "


def crawl(client, prefix=""):
    """Every page that links lead to."""
    pages, left = {}, [f"{prefix}/"]
    while left:
        if (link := left.pop()) not in pages and "window=" not in link:
            response = client.get(link)
            assert "script-src 'self';" in response.headers["content-security-policy"]
            pages[link] = page = Page(response)
            assert page.links() == page.links(f"{prefix}/")
            left += page.links()
    return pages


def test_hostile_content_stays_text_and_its_links_work_under_a_prefix(local):
    shop, catalog, _ = fragile(local, Retry(attempts=1))
    subscription = catalog.subscription()
    document = {"specversion": "1.0", "id": HOSTILE, "source": HOSTILE, "type": "test.step"}
    body = json.dumps(document | {"data": {"key": HOSTILE, "n": 0, "note": HOSTILE}}).encode()
    arrivals = [
        identify(subscription, one, {"headers": {HOSTILE: HOSTILE}}) for one in (body, b"\xff<marquee>\0")
    ]
    catalog.database.connection().run(inbox.receive, subscription.queue_name, arrivals)
    local.wait_dead(catalog, 2)
    console = Console(shop, catalog, authorize=lambda request: HOSTILE)
    pages = crawl(
        TestClient(Starlette(routes=[Mount("/a b", routes=[Mount("/ops", console)])])), "/a%20b/ops"
    )
    for page in pages.values():
        assert "\u202e" not in page.text
        for tag, attrs in page.tags:
            assert tag not in ("marquee", "style") and (tag != "script" or "src" in attrs)
            assert not any(name == "style" or name.startswith("on") for name in attrs)
    messages = [page.text for link, page in pages.items() if "/message?" in link]
    assert any("ValueError: ../<marquee onstart='x'>\"&q=1#%2F+ ?\\u202e" in text for text in messages)
    assert any("\\xff<marquee>\\x00" in text for text in messages)
    by_key = [page.text for link, page in pages.items() if "by=key" in link]
    assert by_key and all("1 message" in text for text in by_key)


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: stack.name)
def test_a_message_shows_its_body_its_effects_and_what_it_caused(stack, namespace, new_database):
    world = World(stack, None, namespace, new_database)
    with world.cleanup:
        shop, billing = world.service("shop"), world.service("billing")
        world.on(billing, Step)(lambda step, ctx, work: work.publish(Other(key=step.key, n=1)))
        world.start(shop, billing)
        (sent,) = world.publish(shop, Step(key="a", n=0, note="gift wrap"))
        until(lambda: operations.has_handled(billing, sent))
        client = client_of(shop, billing, timeout=120)
        assert {"test.step", "test.other"} <= {
            a.get("title", "").split(":")[0] for _, a in Page(client.get("/")).tags
        }
        text = Page(client.get("/message", params={"id": sent})).text
        for part in ('"note": "gift wrap"', "shop confirmed by", "billing handled", "caused test.other"):
            assert part in text


def test_a_database_that_is_down_costs_only_its_own_part(local, tmp_path):
    shop, catalog, _ = fragile(local, Retry(attempts=1))
    local.publish(shop, Step(key="a", n=0, note="no stock"))
    local.wait_dead(catalog)
    audit = Service("audit", database=f"sqlite:///{tmp_path}/missing/audit.db", namespace=local.namespace)
    audit.on(Step)(lambda step, ctx: None)
    client = client_of(audit, shop, catalog)
    for link, part in (
        ("/", "1 dead"),
        ("/dead", "no stock"),
        ("/held", "no stock"),
        ("/search?q=a", "1 message"),
    ):
        text = Page(client.get(link)).text
        assert "audit is unavailable" in text and part in text
    Page(client.get("/queue?service=audit&subscription=audit"), 503)
    assert "No dead letters" not in Page(client_of(audit).get("/dead")).text


def test_a_silent_database_blocks_neither_the_application_nor_more_threads(local):
    shop = local.service("shop")
    shop.setup()
    engine, asked, answer = create_engine(local.url("shop")), [], threading.Event()
    event.listen(engine, "checkout", lambda *_: (asked.append(1), answer.wait(120)))
    audit = Service("audit", database=engine, namespace=local.namespace)

    async def ping(request):
        return PlainTextResponse("pong")

    console = Console(audit, authorize=lambda request: "ann", timeout=120)
    app = Starlette(routes=[Route("/ping", ping), Mount("/ops", console)])
    try:
        client = client_of(audit, timeout=0.05)
        for _ in range(8):
            assert "did not answer" in Page(client.get("/held")).text
        assert 1 <= until(lambda: len(asked)) <= 4
        before = len(asked)
        with (
            serving(app) as url,
            httpx.Client(trust_env=False, timeout=60) as http,
            ThreadPoolExecutor() as pool,
        ):
            page = pool.submit(http.get, f"{url}/ops/held")
            until(lambda: len(asked) > before)
            assert http.get(f"{url}/ping").text == "pong" and not page.done()
            answer.set()
            assert "No key is held" in Page(page.result()).text
        until(lambda: "No key is held" in client.get("/held").text)
    finally:
        answer.set()
        engine.dispose()


class Total(BaseModel):
    n: int


def test_processor_state_and_timers_page_by_page(local):
    def count(step, ctx):
        ctx.state = Total(n=step.n)
        ctx.set_timer("remind", at=datetime(2100, 1, 1, tzinfo=UTC))
        return ()

    shop, totals = local.service("shop"), local.service("totals")
    source("counted", Step).stateful(Total, count, on_timer=lambda name, ctx: ()).to().attach(totals)
    local.start(shop, totals)
    local.publish(shop, *(Step(key=f"k{n:02}", n=n) for n in range(60)))
    client = client_of(shop, totals)
    until(lambda: "&#34;n&#34;: 59" in client.get("/processors?key=k59").text)
    until(lambda: not operations.status(totals).subscriptions[0].backlog)
    until(lambda: not operations.status(totals).outbox.backlog)
    assert [flow.type for flow in operations.service_map(shop, totals).flows] == ["test.step"]
    first = Page(client.get("/processors"))
    assert "remind" in first.text and "2100-01-01 00:00:00 UTC" in first.text
    (following,) = first.links("/processors?after")
    assert len(first.links("/search?q=") + Page(client.get(following)).links("/search?q=")) == 60


def test_open_windows_and_late_events(local):
    service = local.service("meters")
    readings().window(Tumbling(10), grace=0).count().to(Call(lambda result, ctx: None)).attach(service)
    local.start(service)
    local.publish(service, reading("a", 0), reading("a", 10**9), reading("a", 2))
    client = client_of(service)
    until(lambda: "Late events" in Page(client.get("/processors")).text)
    assert "Window from" in Page(client.get("/processors?key=a")).text


def test_long_lists_go_on_to_a_next_page(local):
    shop, catalog, _ = fragile(local, Retry(attempts=1))
    local.publish(shop, *(Step(key=f"k{n}", n=0, note="no stock") for n in range(55)))
    local.wait_dead(catalog, 55)
    client = client_of(shop, catalog)
    for link in ("/held", *Page(client.get("/dead")).links("/letters")):
        first = Page(client.get(link))
        (following,) = (one for one in first.links() if "offset=" in one)
        keys = first.links("/search?q=") + Page(client.get(following)).links("/search?q=")
        assert len(keys) == len(set(keys)) == 55


def test_a_message_that_never_left_its_outbox_and_a_paused_queue(local):
    shop, catalog = local.service("shop"), local.subscriber()
    shop.setup(), catalog.setup()
    (sent,) = local.publish(shop, Step(key="a", n=0, note="piano"))
    ((seq, key),) = local.query(shop, "SELECT seq, message_key FROM dostavka_outbox")
    shop.database.connection().run(
        outbox.fail, shop.full_name, Failure(seq, key, 1, Reason.REFUSED, "too big")
    )
    operations.pause(catalog)
    client = client_of(shop, catalog)
    assert "wait until it is resumed" in crawl(client)["/queue?service=catalog&subscription=catalog"].text
    page = Page(client.get(f"/message?id={sent}"))
    assert all(part in page.text for part in ("too big", '"note": "piano"', "Not received"))
    assert "Confirmed" not in page.text
    Page(client.post("/replay", data={"selected": page.values("selected")}))
    assert operations.dead_letters(shop) == []


def test_empty_pages_and_bad_addresses_explain_themselves(local):
    shop = local.service("shop")
    shop.setup()
    client = client_of(shop)
    text = " ".join(page.text for page in crawl(client).values())
    for part in (
        "Nothing to map yet",
        "No dead letters",
        "No key is held",
        "no processors",
        "No process runs it",
    ):
        assert part in text
    for link, status in {
        "/nowhere": 404,
        "/queue?service=other": 404,
        "/queue?service=shop&subscription=%00": 404,
        "/message?id=%00%ff": 404,
        "/message": 404,
        "/search?q=%00&replayed=%C2%B2": 200,
        "/search?q=a&by=colour": 400,
        "/?window=1y": 400,
        "/held?offset=-1": 400,
        "/held?offset=999999999999999": 200,
    }.items():
        Page(client.get(link), status)


def test_a_body_is_indented_and_otherwise_as_it_was_sent():
    body = rb'{"a":1.10,"a":[12345678901234567890123,{}],"b":"x,\"{:"}'
    assert body_text(body) == (
        '{\n  "a": 1.10,\n  "a": [\n    12345678901234567890123,\n    {}\n  ],\n  "b": "x,\\"{:"\n}'
    )
    assert body_text(b"[" * 1_000_000) == "[" * 100_000
