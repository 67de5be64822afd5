"""The hot statements read few pages, however wrong PostgreSQL's statistics are."""

import pytest

from dostavka import Service
from dostavka.store import history, holds, inbox, leases, outbox
from dostavka.store.records import Arrival, Receipt
from dostavka.store.sql import Sql

ROWS = 30_000
NAME = "dostavka.shop"

FILL = f"""
WITH numbers AS (SELECT n, CASE WHEN n <= {ROWS} THEN 3 ELSE 0 END AS state FROM generate_series(1, {2 * ROWS}) n),
out AS (
    INSERT INTO dostavka_outbox (service, state, id, type, message_key, body)
    SELECT '{NAME}', state, n, 't', CASE state WHEN 3 THEN 'held' ELSE 'k' || n % 1000 END, repeat('x', 300)::bytea
    FROM numbers ORDER BY n
), seen AS (
    INSERT INTO dostavka_receipts (subscription, seq, at, id, source, type)
    SELECT '{NAME}', -n, n, n, 's', 't' FROM numbers
)
INSERT INTO dostavka_inbox (subscription, state, seq, id, source, type, message_key, size, body, properties, received_at)
SELECT '{NAME}', state, n, n, 's', 't', CASE state WHEN 3 THEN 'held' ELSE 'k' || n % 1000 END, 300,
    repeat('x', 300)::bytea, '', 0
FROM numbers
"""


class Explaining(Sql):
    """Notes the most pages that any statement has touched. A count of rows would miss a walk within an index."""

    most = 0

    def _execute(self, text, arguments):
        self.script("SAVEPOINT explained")
        [[[plan]]] = super()._execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}", arguments).fetchall()
        self.script("ROLLBACK TO SAVEPOINT explained")
        self.most = max(self.most, *pages_read(plan["Plan"]))
        return super()._execute(text, arguments)


def pages_read(node):
    if "Scan" in node["Node Type"] and not node["Node Type"].startswith(("CTE", "Subquery")):
        yield node["Shared Hit Blocks"] + node["Shared Read Blocks"]
    yield 0
    for child in node.get("Plans", []):
        yield from pages_read(child)


def relay_round(sql):
    messages = outbox.claim(sql, NAME, "shop", 10).messages
    assert len(messages) == 10
    outbox.archive(sql, NAME, messages)


def worker_round(sql):
    deliveries, _ = inbox.ready(sql, NAME, 10, list(range(100)), [f"k{n}" for n in range(30)], [ROWS + 40])
    assert len(deliveries) == 10
    leases.open_claim(sql, NAME, "process", "token")
    inbox.finish(sql, Receipt(NAME, deliveries, "process", "token", waits_for_disk=True))


def intake_round(sql):
    arrivals = [Arrival(str(2 * ROWS - 5 + n), "s", "t", "k", None, b"{}", b"{}") for n in range(20)]
    sql.script(f"ALTER TABLE dostavka_receipts ALTER seq RESTART {3 * ROWS}")
    assert inbox.receive(sql, NAME, arrivals) == 14
    named_by_key = [
        Arrival(f"welcome:customer-{n}", "s", "t", f"customer-{n}", None, b"", b"") for n in range(25)
    ]
    sql.script(*sql.dialect.by_index)
    assert inbox.receive(sql, NAME, named_by_key) == 25
    sql.script("RESET ALL")
    assert inbox.runnable(sql, NAME, 100) == 100


def release_round(sql):
    for line in (holds.inbox_table(NAME), holds.outbox_table(NAME)):
        holds.hold(sql, line, "held", 0)
        assert holds.release(sql, line, ["held"]) == 1
        assert holds.wake_due(sql, line) is None


def trim_round(sql):
    sql.script(*sql.dialect.by_index)
    assert history.trim(sql, history.RECEIPTS, NAME, 0) == 10


@pytest.mark.parametrize("analysed", ["never", "while empty", "while full"])
def test_no_hot_statement_reads_the_backlog(new_database, analysed, monkeypatch):
    monkeypatch.setattr(holds, "RELEASED_AT_ONCE", 10)
    monkeypatch.setattr(history, "TRIMMED_AT_ONCE", 10)
    service = Service("shop", database=new_database("postgresql"))
    service.setup()

    def measure(sql):
        for table in ("outbox", "inbox", "receipts"):
            sql.script(f"ALTER TABLE dostavka_{table} SET (autovacuum_enabled = false)")
        steps = {"never": [FILL], "while empty": ["ANALYZE", FILL], "while full": [FILL, "ANALYZE"]}
        sql.script(*steps[analysed])
        # The first call of a routine reads the catalogue.
        sql.script("SELECT dostavka_outbox_head(''), dostavka_inbox_head('')")
        found = {}
        with sql.transaction():
            for work in (relay_round, worker_round, intake_round, release_round, trim_round):
                explaining = Explaining(sql.cursor, sql.dialect, sql.driver, begun=True)
                work(explaining)
                found[work.__name__] = explaining.most
        return found

    found = service.database.connection().run(measure)
    service.database.engine.dispose()

    assert max(found.values()) <= 190, found


@pytest.mark.parametrize("chosen", [[3], [2, 3, 4], [4, 2], [2, 4, 4], [1, 2, 4, 5]])
def test_a_range_stands_for_a_list_only_without_a_gap(new_database, chosen):
    service = Service("shop", database=new_database("postgresql"))

    def matching(sql):
        these, values = sql.dialect.among(chosen)
        return sql.column(f"SELECT seq FROM generate_series(1, 5) seq WHERE {these}", **values)

    assert service.database.connection().run(matching) == sorted(set(chosen))
    service.database.engine.dispose()
