"""Finding messages and keys."""

from dostavka import Retry
from dostavka.operations import processors
from dostavka.processors import Call, Tumbling
from tests.console.support import Page, client_of
from tests.operations.scenes import fragile
from tests.processors.support import reading, readings
from tests.waiting import until
from tests.world import Step

# A Persian half-space, a Japanese space, a no-break space, a joined emoji and a Thai word break.
WORDS = ["علی\u200cرضا", "山田\u3000太郎", "SKU\u00a07", "👩\u200d🔬", "สม\u200bชาย"]


def test_keys_in_any_script_are_shown_as_text_and_found_when_pasted(on_server, cli):
    shop, catalog, _ = fragile(on_server, Retry(attempts=1))
    on_server.publish(shop, *(Step(key=key, n=0, note="no stock") for key in [*WORDS, "a\u202eb\x1b"]))
    on_server.wait_dead(catalog, 6)
    client = client_of(shop, catalog)
    page, listed = client.get("/held").text, cli("dead", "list", catalog).stdout
    for shown in [*WORDS, "a\\u202eb\\x1b"]:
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
    on_server.publish(service, *(reading(key, time) for key in ("mine", "other") for time in (10**9, 2)))
    (name,) = processors.names(service)
    until(lambda: len(processors.late_events(service, name)) == 2)
    text = Page(client_of(service).get("/processors?key=mine")).text
    assert "Late events" in text and "other" not in text
    assert [one.key for one in processors.late_events(service, name, key="other", limit=1)] == ["other"]
