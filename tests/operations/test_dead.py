import base64
import json
import logging

import pytest

from dostavka import Envelope, Event, operations
from dostavka.intake.arrivals import identify
from dostavka.operations import ALL, Selection
from dostavka.operations.causes import raised_at
from dostavka.store import inbox, outbox
from dostavka.store.records import Failure, Reason
from tests.console.support import bury
from tests.operations.scenes import fragile
from tests.world import Step

HOSTILE = "\x1b[2J\x9b\u202e[red]x[/red]"


def test_a_replay_releases_the_key_in_order_and_twice_is_harmless(world, cli, caplog):
    shop, catalog, broken = fragile(world)
    first, _ = world.publish(shop, Step(key="a", n=0, note="no stock"), Step(key="a", n=1))
    world.wait_dead(catalog)
    (letter,) = cli.json("dead", "list", catalog)
    assert (letter["id"], letter["key"], letter["attempts"]) == (first, "a", 2)
    shown = cli("dead", "show", catalog, first).stdout
    assert "attempt 2 failed: ValueError: no stock" in shown
    assert "raise ValueError(event.note)" in shown
    broken.clear()
    with caplog.at_level(logging.INFO, "dostavka"):
        assert "Replayed 1 dead letter." in cli("dead", "replay", catalog, first).stdout
    assert any("replayed" in line and first in line for line in caplog.messages)
    assert "Replayed 0" in cli("dead", "replay", catalog, first).stdout
    world.expect(catalog, {"a": [0, 1]})
    assert cli.json("dead", "list", catalog) == []


def test_selectors_groups_and_pages(local, cli):
    shop, catalog, _ = fragile(local)
    notes = {"a": "no stock for 'a-1'", "b": "no stock for 'b'", "c": "100% wrong"}
    local.publish(shop, *(Step(key=key, n=0, note=note) for key, note in notes.items()))
    local.wait_dead(catalog, 3)

    def keys(*selectors):
        return "".join(letter["key"] for letter in cli.json("dead", "list", catalog, *selectors))

    assert keys("--error", "NO STOCK") == "ab"
    assert keys("--error", "%") == "c"
    assert keys("--type", "test.step", "--subscription", "catalog", "--key", "b") == "b"
    assert keys("--type", "test.other") == keys("--outbox") == ""
    assert [one.key for one in operations.dead_letters(catalog, limit=1, offset=1)] == ["b"]
    (group,) = operations.dead_groups(catalog)
    assert (group.count, len(group.wordings)) == (3, 3)
    assert group.first.raised_at.endswith("in handle")
    assert "it has catalog" in cli.error("dead", "list", catalog, "--subscription", "catalgo")
    assert "--all" in cli.error("dead", "discard", catalog)
    assert "empty" in cli.error("dead", "discard", catalog, "--error", "")
    assert "knows no message 'typo'" in cli.error("dead", "replay", catalog, "typo")
    bury(catalog, "de", "KeyError: 'a-1'")
    bury(catalog, "f", "KeyError: 'b'")
    operations.discard(catalog, Selection(group=group.group))
    assert keys() == "def"
    assert len(operations.dead_groups(catalog)) == 1  # with no traceback, by the text without its values


def test_discard_asks_at_a_terminal_and_lets_the_key_go_on(local, cli, monkeypatch):
    shop, catalog, _ = fragile(local)
    local.publish(shop, Step(key="a", n=0, note="bad"), Step(key="a", n=1))
    local.wait_dead(catalog)
    monkeypatch.setattr("dostavka.cli.repairing.at_terminal", lambda: True)
    cli("dead", "discard", catalog, "--all", input="n\n", code=1)
    assert len(operations.dead_letters(catalog)) == 1
    cli("dead", "discard", catalog, "--all", input="y\n")
    local.expect(catalog, {"a": [1]})


def test_content_never_drives_the_terminal(local, cli):
    _, catalog, _ = fragile(local)
    # Only another system can send such a key.
    data = {"key": HOSTILE + "\nforged", "n": 0, "note": HOSTILE}
    body = json.dumps({"specversion": "1.0", "id": "1", "source": "s", "type": "test.step", "data": data})
    subscription = catalog.subscription()
    arrival = identify(subscription, body.encode(), {})
    catalog.database.connection().run(inbox.receive, subscription.queue_name, [arrival])
    local.wait_dead(catalog)
    for arguments in (("dead", "list"), ("dead", "show"), ("dead", "discard", "--all")):
        output = cli(*arguments, catalog).stdout
        assert "\\x1b[2J\\x9b\\u202e[red]x[/red]" in output
        assert not {"\x1b", "\x9b", "\u202e"} & set(output)
        assert "\nforged" not in output


def test_an_unreadable_letter_keeps_its_bytes_and_a_replay_says_so(local, cli):
    catalog, body = local.subscriber(), b"\xff\x00not json\r\n"
    catalog.setup()
    subscription = catalog.subscription()
    arrival = identify(subscription, body, {"headers": {"from": "php"}})
    catalog.database.connection().run(inbox.receive, subscription.queue_name, [arrival])
    assert cli("dead", "show", catalog, arrival.id, "--body").stdout_bytes == body
    (shown,) = cli.json("dead", "show", catalog, arrival.id)
    assert (base64.b64decode(shown["body_base64"]), shown["headers"]) == (body, {"from": "php"})
    assert "still cannot be read" in cli.error("dead", "replay", catalog, "--all")
    assert len(operations.dead_letters(catalog)) == 1


class Legacy(Event, type="test.legacy", key="key", envelope=Envelope(source="php", id="uid", type="kind")):
    key: str
    n: int


def test_a_replay_receives_an_unreadable_letter_that_a_newer_reader_can_identify(local):
    old, new = local.subscriber(), local.subscriber("catalog", Step, Legacy)
    old.setup()
    body, queue = b'{"uid": "u-1", "kind": "test.legacy", "key": "a", "n": 7}', old.subscription().queue_name
    old.database.connection().run(inbox.receive, queue, [identify(old.subscription(), body, {})])
    (letter,) = operations.dead_letters(old)
    assert letter.reason == Reason.UNREADABLE
    assert operations.replay(old, ALL) == operations.Repair((), (letter,))

    # Before the new code runs, since a running worker would release the letter by itself.
    assert operations.replay(new, ALL) == operations.Repair((letter,))
    assert operations.replay(new, [letter]) == operations.Repair(())
    (journey,) = operations.trace("u-1", new).messages
    assert (journey.source, journey.type, journey.key) == ("php", "test.legacy", "a")
    # It now has a true receipt, which absorbs a redelivery.
    new.database.connection().run(inbox.receive, queue, [identify(new.subscription(), body, {})])
    assert local.count(new, "inbox") == 1
    local.start(new)
    local.expect(new, {"a": [7]})
    assert operations.has_handled(new, "u-1") and operations.dead_letters(new) == []


def test_outbox_letters_are_replayed_and_discarded(world):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    world.publish(shop, *(Step(key=key, n=n) for n in range(2) for key in "ab"))
    for seq, key in world.query(shop, "SELECT seq, message_key FROM dostavka_outbox ORDER BY seq LIMIT 2"):
        shop.database.connection().run(
            outbox.fail, shop.full_name, Failure(seq, key, 1, Reason.REFUSED, "too big")
        )
    world.start(shop, catalog)
    assert [(one.subscription, one.key) for one in operations.dead_letter_details(shop)] == [
        (None, "a"),
        (None, "b"),
    ]
    operations.discard(shop, Selection(key="a"))
    operations.replay(shop, ALL)
    world.expect(catalog, {"a": [1], "b": [0, 1]})


@pytest.mark.parametrize(
    ("files", "place"),
    [
        (["/app/shop.py", "/venv/lib/python3.12/site-packages/httpx/_models.py"], "/app/shop.py:1 in f"),
        (["/app/shop.py", "/app/api.py", "/usr/lib/python3.11/json/decoder.py"], "/app/api.py:2 in f"),
        (
            ["/venv/site-packages/shop/a.py", "/venv/site-packages/shop/b.py"],
            "/venv/site-packages/shop/b.py:2 in f",
        ),
        ([], None),
    ],
)
def test_an_error_is_placed_at_the_applications_last_line(files, place):
    frames = "".join(
        f'  File "{file}", line {line}, in f\n    call()\n' for line, file in enumerate(files, 1)
    )
    assert raised_at(f"Traceback (most recent call last):\n{frames}KeyError: 'a'\n") == place
