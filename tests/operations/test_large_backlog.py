"""With a large outbox, `status` and `trace` each pass over it once. Rows are counted, and never time."""

import pytest

from dostavka import operations
from dostavka.store.reports import search
from dostavka.store.sql import Sql
from tests.waiting import until
from tests.world import Other, Step

ROWS = 30_000


def rows_read(node):
    """How many rows of the outbox a plan has looked at."""
    if node.get("Relation Name") == "dostavka_outbox":
        yield (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
    for child in node.get("Plans", []):
        yield from rows_read(child)


@pytest.mark.parametrize("analysed", [False, True], ids=["no statistics", "statistics"])
def test_status_and_trace_read_the_outbox_once(served, monkeypatch, analysed):
    shop = served.subscriber("shop")
    shop.setup()
    (handled,) = served.publish(shop, Step(key="k1", n=0))
    with shop.start():
        until(lambda: operations.has_handled(shop, handled) and not served.count(shop, "outbox"))
    served.query(shop, "ALTER TABLE dostavka_outbox SET (autovacuum_enabled = false)")
    served.query(
        shop,
        "INSERT INTO dostavka_outbox (service, id, type, message_key, body)"
        f" SELECT :name, 'm' || n, 'test.step', 'k' || n % 100, '' FROM generate_series(1, {ROWS}) n",
        name=shop.full_name,
    )
    if analysed:
        served.query(shop, "ANALYZE")
    monkeypatch.setattr("dostavka.store.reports.counts._READ_FOR_AGE", 200)
    execute, read = Sql._execute, []

    def explaining(sql, text, arguments):
        if "dostavka_outbox" in text:
            [[[plan]]] = execute(sql, f"EXPLAIN (ANALYZE, FORMAT JSON) {text}", arguments).fetchall()
            read.extend(rows_read(plan["Plan"]))
        return execute(sql, text, arguments)

    def once(ask):
        read.clear()
        answer = ask()
        assert ROWS * 0.99 <= sum(read) <= ROWS * 1.25, read
        return answer

    monkeypatch.setattr(Sql, "_execute", explaining)
    assert once(lambda: operations.status(shop, broker_timeout=None)).outbox.backlog == ROWS
    assert once(lambda: operations.trace(handled, shop)).messages[0].handled_by("shop")
    assert once(lambda: operations.trace(f"m{ROWS}", shop)).messages[0].wait.state == "no_relay"
    assert once(lambda: operations.trace("k1", shop)).messages[0].id == "m1"


def test_what_a_message_caused_is_found_unsent_and_does_not_crowd_out_its_keys_others(local, monkeypatch):
    monkeypatch.setattr(search, "MOST_CAUSED", 3)
    shop = local.service("shop")
    local.on(shop, Step)(lambda event, ctx, work: [work.publish(Other(key="b", n=n)) for n in range(10)])
    shop.setup()
    (cause,) = local.publish(shop, Step(key="a", n=0))
    with shop.start():
        until(lambda: operations.has_handled(shop, cause))
    (later,) = local.publish(shop, Step(key="a", n=1))
    first, second = operations.trace("a", shop, limit=2).messages
    assert (first.id, len(first.caused), second.id) == (cause, 3, later)
