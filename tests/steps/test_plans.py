"""PostgreSQL keeps the plan of a step's look-up. It must be a good one even if it was made for empty tables."""

import pytest

from dostavka import Service
from dostavka.store import inbox, steps
from dostavka.store.records import Arrival, StepAddress, StepResult

NAME = "dostavka.shop"
FILL = f"""
WITH numbers AS (SELECT -n AS n FROM generate_series(1, 20000) n), seen AS (
    INSERT INTO dostavka_receipts (subscription, seq, at, id, source, type) SELECT '{NAME}', n, n, n, 's', 't' FROM numbers
)
INSERT INTO dostavka_steps SELECT '{NAME}', n, n, 'charge', n, 1, 1, '1' FROM numbers
"""
PAGES = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relname LIKE 'dostavka%'"


@pytest.mark.parametrize("statistics", ["SELECT 1", "VACUUM ANALYZE {}"], ids=["none", "of empty tables"])
def test_a_step_reads_few_pages_once_the_tables_have_grown(new_database, statistics):
    service = Service("shop", database=new_database("postgresql"))
    service.setup()

    def run_step(sql, name):
        step = StepAddress("id", "s", 1, name)
        assert steps.find(sql, NAME, step) is None
        steps.add(sql, StepResult(step, 1, 1, "2"))
        assert steps.find(sql, NAME, step) == "2"

    def measure(sql):
        for table in ("dostavka_steps", "dostavka_receipts", "dostavka_inbox"):
            sql.script(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
            sql.script(statistics.format(table))
        inbox.receive(sql, NAME, [Arrival("id", "s", "t", None, None, b"{}", b"{}")])
        for number in range(12):  # the server settles on one plan after five runs
            run_step(sql, str(number))
        sql.script(FILL)
        with sql.transaction():
            before = sql.value(PAGES)
            run_step(sql, "charge")
            return sql.value(PAGES) - before

    connection = service.database.connection("dostavka:test:0")
    pages = connection.run(measure)
    connection.close()
    service.database.engine.dispose()
    assert 0 < pages < 60
