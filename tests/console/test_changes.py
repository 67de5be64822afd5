import logging

from dostavka import Retry, operations
from dostavka.operations import Selection
from tests.console.support import Page, client_of
from tests.operations.scenes import fragile
from tests.world import Step


def kill(world, shop, catalog, keys, total):
    world.publish(shop, *(Step(key=key, n=0, note=f"no stock for '{key}'") for key in keys))
    world.wait_dead(catalog, total)


def dead_keys(catalog):
    return "".join(letter.key for letter in operations.dead_letters(catalog))


def test_a_bulk_discard_takes_only_what_was_shown_and_confirmed(world, caplog):
    shop, catalog, _ = fragile(world, Retry(attempts=1))
    client = client_of(shop, catalog)
    kill(world, shop, catalog, "ab", 2)
    selected = Page(client.get("/dead")).values("selected")
    kill(world, shop, catalog, "c", 3)
    asked = Page(client.post("/discard", data={"selected": selected, "back": "/dead"}))
    assert "Discard 2 dead letters?" in asked.text
    kill(world, shop, catalog, "d", 4)
    assert dead_keys(catalog) == "abcd"

    form = {name: asked.values(name) for name in ("selected", "back", "confirmed")}
    with caplog.at_level(logging.INFO, "dostavka"):
        assert "Discarded 2 dead letters." in Page(client.post("/discard", data=form)).text
    assert dead_keys(catalog) == "cd"
    assert sum("'alice'" in line and "discarded the dead letter" in line for line in caplog.messages) == 2
    assert "nothing left to do" in Page(client.post("/discard", data=form)).text
    assert dead_keys(catalog) == "cd"


def test_a_letter_that_died_again_since_it_was_shown_is_not_touched(local):
    shop, catalog, _ = fragile(local, Retry(attempts=1))
    client = client_of(shop, catalog)
    kill(local, shop, catalog, "ab", 2)
    (link,) = Page(client.get("/dead")).links("/letters")
    group, *_, first, _ = Page(client.get(link)).values("selected")
    operations.replay(catalog, Selection(key="a"))
    local.wait_dead(catalog, 2)
    for selected, status, answer in (
        (group, 200, "Discard 1 dead letter? The selection has changed"),
        (first, 200, "Replayed 1 dead letter. An earlier request did it"),
        ([], 200, "Nothing was selected"),
        ("all", 400, "cannot be read"),
    ):
        response = client.post("/discard", data={"selected": selected, "confirmed": "discard"})
        assert answer in Page(response, status).text
    assert dead_keys(catalog) == "ab"


def test_ticked_letters_are_replayed_after_a_confirmation(local):
    shop, catalog, broken = fragile(local, Retry(attempts=1))
    client = client_of(shop, catalog)
    kill(local, shop, catalog, "abc", 3)
    (link,) = Page(client.get("/dead")).links("/letters")
    *_, a, b, c = Page(client.get(link)).values("selected")
    broken.clear()
    form = {"selected": [a, c], "back": link}
    assert "Replay 2 dead letters?" in Page(client.post("/replay", data=form)).text
    assert dead_keys(catalog) == "abc"
    Page(client.post("/replay", data=form | {"confirmed": "replay"}))
    local.expect(catalog, {"a": [0], "c": [0]})
    emptied = Page(client.post("/replay", data={"selected": b, "back": link})).text
    assert "Replayed 1 dead letter." in emptied and "No dead letters" in emptied


def test_pause_and_resume(local):
    shop, catalog = local.service("shop"), local.subscriber()
    shop.setup(), catalog.setup()
    client, form = client_of(shop, catalog), {"service": "catalog", "subscription": "catalog"}
    assert "Resume" in Page(client.post("/pause", data=form)).text
    local.start(shop, catalog)
    (sent,) = local.publish(shop, Step(key="a", n=0))
    Page(client.post("/resume", data=form | {"subscription": "other"}), 404)
    assert operations.status(catalog).subscriptions[0].paused_at
    Page(client.post("/resume", data=form))
    local.expect(catalog, {"a": [0]})
    assert "Done: its handler's transaction committed" in Page(client.get(f"/message?id={sent}")).text
