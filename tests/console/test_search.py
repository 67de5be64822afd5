"""Finding messages and keys."""

import time

from dostavka import Retry, operations
from dostavka.operations import processors
from dostavka.processors import Call, Tumbling
from tests.console.support import Page, client_of
from tests.operations.scenes import fragile
from tests.processors.support import reading, readings
from tests.waiting import until
from tests.world import Step, record

# A Persian half-space, a Japanese space, a no-break space, a joined emoji and a Thai word break.
WORDS = ["علی\u200cرضا", "山田\u3000太郎", "SKU\u00a07", "👩\u200d🔬", "สม\u200bชาย"]


def test_keys_in_any_script_are_shown_as_text_and_found_when_pasted(on_server, cli):
    shop, catalog, _ = fragile(on_server, Retry(attempts=1))
    on_server.publish(shop, *(Step(key=key, n=0, note="no stock") for key in [*WORDS, "a\u202eb"]))
    on_server.wait_dead(catalog, 6)
    client = client_of(shop, catalog)
    page, listed = client.get("/held").text, cli("dead", "list", catalog).stdout
    for shown in [*WORDS, "a\\u202eb"]:
        assert shown in page and shown in listed
        assert "1 message" in Page(client.get("/search", params={"q": shown})).text
    # Browsers copy a no-break space as a plain one.
    assert "1 message" in Page(client.get("/search", params={"q": "SKU 7"})).text


def test_held_keys_are_filtered_by_text_and_by_queue(on_server):
    shop, catalog, _ = fragile(on_server, Retry(attempts=1))
    keys = [f"order-{n}" for n in range(55)] + ["Ärger 100%"]
    on_server.publish(shop, *(Step(key=key, n=0, note="no stock") for key in keys))
    on_server.wait_dead(catalog, 56)
    client = client_of(shop, catalog)

    def found(**filters):
        return len(Page(client.get("/held", params=filters)).links("/search?q="))

    assert found(key="ärger") == found(key="%") == found(key=" order-54 ") == 1
    assert found(key="order-5", service="catalog") == 6
    assert found(key="order", offset=50) == 5
    assert found(service="shop") == 0
    assert "No key is held" not in Page(client.get("/held?key=other")).text


def test_looking_up_a_key_shows_only_its_own_late_events(on_server):
    service = on_server.service("meters")
    readings().window(Tumbling(10), grace=0).count().to(Call(lambda result, ctx: None)).attach(service)
    on_server.start(service)
    on_server.publish(service, *(reading(key, at) for key in ("mine", "other") for at in (10**9, 2)))
    (name,) = processors.names(service)
    until(lambda: len(processors.late_events(service, name)) == 2)
    text = Page(client_of(service).get("/processors?key=mine")).text
    assert "Late events" in text and "other" not in text
    assert [one.key for one in processors.late_events(service, name, key="other", limit=1)] == ["other"]


def test_a_timer_shows_when_it_will_fire_though_its_event_is_old(on_server, cli):
    def remind(event, ctx):
        ctx.set_timer("soon", after=300)
        ctx.set_timer("later", after=3540)

    service = on_server.service("meters")
    readings().stateful(int, remind, on_timer=lambda name, ctx: (), grace=60).to().attach(service)
    on_server.start(service)
    published_at = time.time()
    on_server.publish(service, reading("a", 0))  # it happened in 2020
    (name,) = processors.names(service)
    (state,) = until(lambda: processors.key_state(service, name, "a"))
    read_at = time.time()
    text = Page(client_of(service).get("/processors?key=a")).text
    assert "soon fires in 6 min" in text and "later fires in 60 min" in text and "d ago" not in text
    assert published_at - 1 < state.fires_at["soon"].timestamp() - 360 < read_at + 1
    assert "fires at about" in cli("state", "show", service, name, "a").stdout


def test_a_waiting_message_is_found_under_any_number_of_newer_ones(on_server, cli):
    shop, catalog = on_server.service("shop"), on_server.service("catalog")

    @on_server.on(catalog, Step, retry=Retry(attempts=1), hold_key=False)
    def handle(event, ctx, work):
        if event.n == 0:
            raise ValueError("no stock")
        record(event, ctx, work)

    on_server.start(shop, catalog)
    sent = on_server.publish(shop, *(Step(key="a", n=n) for n in range(56)))
    on_server.expect(catalog, {"a": list(range(1, 56))})
    client = client_of(shop, catalog)
    first = Page(client.get("/search?q=a"))
    assert sent[0] in first.links("/message")[0]
    (following,) = (link for link in first.links() if "offset=" in link)
    links = first.links("/message") + Page(client.get(following)).links("/message")
    assert len(links) == len(set(links)) == 56
    assert sent[0] in cli("trace", "a", shop, catalog, "--limit", "1").stdout


def test_the_message_that_holds_a_key_comes_before_those_that_wait_behind_it(local):
    shop, catalog, _ = fragile(local, Retry(attempts=1))
    sent = local.publish(
        shop, Step(key="a", n=0, note="no stock"), *(Step(key="a", n=n) for n in range(1, 9))
    )
    until(lambda: local.count(catalog, "inbox") == 9 and not local.count(shop, "outbox"))
    pages = [operations.trace("a", shop, catalog, limit=4, offset=offset) for offset in (0, 4, 8)]
    assert [one.id for page in pages for one in page.messages] == list(sent)
    assert [page.truncated for page in pages] == [True, True, False]
