"""What a replay or a discard says that it will do, and that it has done."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dostavka import Reject, Retry, operations
from dostavka.operations import ALL, Selection
from tests.console.support import Page, bury, client_of, failing_to_delete, submit
from tests.operations.scenes import fragile
from tests.servers import Proxy
from tests.waiting import until
from tests.world import Step, record

SLOWLY = Retry(delay=600, max_delay=600)


def confirmation(client, action="/discard", link="/dead"):
    """Select everything in a list, and press a button."""
    selected = Page(client.get(link)).values("selected")
    return Page(client.post(action, data={"selected": selected, "back": link}))


def idle_catalog(world, **options):
    catalog = world.subscriber(**options)
    catalog.setup()
    return catalog


def test_a_double_click_says_what_was_done(on_server):
    catalog = idle_catalog(on_server)
    client = client_of(catalog)
    for action, done in (("/discard", "Discarded"), ("/replay", "Replayed")):
        bury(catalog, [f"k{n}" for n in range(120)])
        asked = confirmation(client, action)
        with ThreadPoolExecutor() as pool:
            clicks = [pool.submit(submit, client, action, asked) for _ in range(2)]
        # Behind a load balancer, the second click may reach another process.
        responses = [*(click.result() for click in clicks), submit(client_of(catalog), action, asked)]
        for response in responses:
            assert f"{done} 120 dead letters." in Page(response).text
        assert operations.dead_letters(catalog) == []


def test_letters_are_grouped_by_the_type_of_their_error_and_where_it_was_raised(on_server, cli, monkeypatch):
    shop, catalog = on_server.service("shop"), on_server.service("catalog")

    @on_server.on(catalog, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        if event.key.startswith("http"):
            raise OSError(f"HTTP {event.note}")
        if event.key == "price":
            {}["sku"]
        if event.key == "stock":
            {}["sku"]
        raise Reject(f"unknown customer {event.note}")

    on_server.start(shop, catalog)
    names = ["Ann", "Bob", "Cy: Jr", "Di", "Ed"]
    on_server.publish(
        shop,
        Step(key="http-gone", n=0, note="404"),
        *(Step(key=f"http-{n}", n=0, note="503") for n in range(19)),
        Step(key="price", n=0),
        Step(key="stock", n=0),
        *(Step(key=f"customer-{n}", n=0, note=name) for n, name in enumerate(names)),
    )
    on_server.wait_dead(catalog, 27)
    assert [group.count for group in operations.dead_groups(catalog)] == [20, 5, 1, 1]

    client = client_of(catalog)
    listed = Page(client.get("/dead"))
    assert "19 × OSError: HTTP 503" in listed.text and "1 × OSError: HTTP 404" in listed.text
    asked = confirmation(client).text
    assert "19 × OSError: HTTP 503" in asked and "1 × OSError: HTTP 404 http-gone" in asked
    assert all(f"unknown customer {name} customer-{n}" in asked for n, name in enumerate(names))
    monkeypatch.setattr("dostavka.cli.repairing.at_terminal", lambda: True)
    prompt = cli("dead", "discard", catalog, "--all", input="n\n", code=1).stderr
    assert "1 × OSError: HTTP 404\n" in prompt and "http-gone" in prompt

    whole_group, unavailable, gone, *_ = Page(client.get(listed.links("/letters")[0])).values("selected")
    assert len({whole_group, unavailable, gone}) == 3
    Page(client.post("/discard", data={"selected": gone, "confirmed": "discard"}))
    assert len(operations.dead_letters(catalog)) == 26
    assert operations.dead_letters(catalog, Selection(key="http-gone")) == []


def test_a_bulk_discard_that_the_database_interrupts_says_how_far_it_got(on_server, cli, caplog):
    catalog = idle_catalog(on_server)
    bury(catalog, [f"k{n}" for n in range(500)])
    client = client_of(catalog)
    asked = confirmation(client)
    with failing_to_delete(on_server, catalog, "k150"):
        response = submit(client, "/discard", asked)
    assert "Discarded 100 of 500" in Page(response).text
    assert len(operations.dead_letters(catalog)) == 400
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert any(
        "'alice'" in line and "discarded 100 of 500" in line and "disk full" in line for line in warnings
    )

    # Pressing the button again asks about the rest.
    assert "Discard 400 dead letters?" in Page(submit(client, "/discard", asked)).text
    with failing_to_delete(on_server, catalog, "k350"):
        assert "Discarded 200 of 400" in cli("dead", "discard", catalog, "--all", code=1).stderr
    assert len(operations.dead_letters(catalog)) == 200


def test_a_discard_whose_commit_gets_no_answer_does_not_claim_to_know(served):
    catalog = idle_catalog(served)
    bury(catalog, "abc")
    with Proxy.to(served.url("catalog")) as proxy:
        remote = served.subscriber(database=proxy.through(served.url("catalog")))
        letters = operations.dead_letters(remote)
        proxy.fatal = b"COMMIT\0"
        with pytest.raises(operations.RepairInterrupted, match=r"0 of 3.*3 more may or may not") as caught:
            operations.discard(remote, letters)
        remote.database.engine.dispose()
    assert (caught.value.changed, caught.value.uncertain) == ((), tuple(letters))


def test_letters_of_several_groups_are_selected_together(on_server):
    catalog = idle_catalog(on_server)
    for keys, error in (("abc", "ValueError: x"), ("de", "KeyError: x"), ("f", "OSError: x")):
        bury(catalog, keys, error)
    client = client_of(catalog)
    first, _, third = dict.fromkeys(Page(client.get("/dead")).values("selected"))
    asked = Page(client.post("/discard", data={"selected": [first, third], "back": "/dead"}))
    assert "Discarded 4 dead letters." in Page(submit(client, "/discard", asked)).text
    assert [letter.key for letter in operations.dead_letters(catalog)] == ["d", "e"]


def test_a_retrying_message_is_retried_now_or_discarded(on_server):
    shop, catalog, broken = fragile(on_server, SLOWLY)
    on_server.publish(
        shop, *(Step(key=key, n=n, note="" if n else "no stock") for n in (0, 1) for key in "ab")
    )
    until(lambda: len(operations.retrying(catalog)) == 2)
    client = client_of(shop, catalog)
    a, b = Page(client.get("/held")).values("selected")

    # A double click spends one attempt.
    assert "Retried 1 message." in Page(client.post("/retry", data={"selected": a})).text
    until(lambda: [one.attempts for one in operations.retrying(catalog)] == [2, 1])
    assert "Retried 1 message." in Page(client.post("/retry", data={"selected": a})).text
    assert operations.retrying(catalog)[0].due_at is not None
    assert operations.discard(catalog, ALL).changed == ()

    asked = Page(client.post("/discard", data={"selected": b, "back": "/held"}))
    assert "Discard 1 retrying message?" in asked.text
    assert "Discarded 1 retrying message." in Page(submit(client, "/discard", asked)).text
    on_server.expect(catalog, {"b": [1]})

    broken.clear()
    (link,) = Page(client.get("/retrying")).links("/message")
    Page(client.post("/retry", data={"selected": Page(client.get(link)).values("selected")}))
    on_server.expect(catalog, {"a": [0, 1], "b": [1]})
    until(lambda: "catalog retried early" in Page(client.get(link)).text)


def test_the_command_line_retries_and_discards(on_server, cli, monkeypatch):
    shop, catalog, broken = fragile(on_server, SLOWLY)
    on_server.publish(
        shop, *(Step(key=key, n=n, note="" if n else "no stock") for n in (0, 1) for key in "ab")
    )
    until(lambda: len(cli.json("retry", "list", catalog)) == 2)
    assert "`dostavka retry now apps:catalog`" in cli("dead", "replay", catalog, "--key", "a").stderr
    assert "--all" in cli.error("retry", "discard", catalog)
    assert "knows no message" in cli.error("retry", "now", catalog, "typo")
    broken.clear()
    assert "Retried 1 message." in cli("retry", "now", catalog, "--key", "a").stdout
    on_server.expect(catalog, {"a": [0, 1]})

    monkeypatch.setattr("dostavka.cli.repairing.at_terminal", lambda: True)
    cli("retry", "discard", catalog, "--all", input="n\n", code=1)
    assert "Discarded 1 retrying message." in cli("retry", "discard", catalog, "--all", input="y\n").stdout
    on_server.expect(catalog, {"a": [0, 1], "b": [1]})
    assert operations.trace("b", catalog).messages[0].receptions[0].state == "discarded"


def test_an_attempt_that_is_running_when_its_message_is_discarded_never_commits(on_server):
    shop, catalog = on_server.service("shop"), on_server.service("catalog")
    attempts, discarded = [], threading.Event()

    @on_server.on(catalog, Step, retry=Retry(delay=0.01))
    def handle(event, ctx, work):
        record(event, ctx, work)
        if event.n == 0:
            attempts.append(event)
            if len(attempts) == 1:
                raise OSError("no answer")
            discarded.wait(60)

    on_server.start(shop, catalog)
    on_server.publish(shop, Step(key="a", n=0), Step(key="a", n=1))
    until(lambda: len(attempts) == 2)
    try:
        assert len(operations.discard_retrying(catalog, ALL).changed) == 1
    finally:
        discarded.set()
    on_server.expect(catalog, {"a": [1]})
