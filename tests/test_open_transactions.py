"""On PostgreSQL a read skips the deleted rows that an open transaction keeps, and still misses no message."""

import random
from contextlib import ExitStack

import pytest

from dostavka import Service
from dostavka.handling.flusher import Flusher
from dostavka.store import crowding, history, inbox, outbox, processors
from dostavka.store.records import PARTITIONS
from dostavka.store.reports import progress
from dostavka.store.sql import Sql
from tests.servers.databases import admin
from tests.test_query_plans import pages_read
from tests.waiting import until

NAME = "dostavka.shop"

ADD = {
    "outbox": "INSERT INTO dostavka_outbox (service, state, seq, id, type, message_key, body)"
    " SELECT '{owner}', {state}, n, n, 't', n, repeat('x', 300)::bytea FROM generate_series({first}, {last}) n",
    "inbox": "INSERT INTO dostavka_inbox"
    " (subscription, state, seq, id, source, type, message_key, size, body, properties, received_at)"
    " SELECT '{owner}', {state}, n, n, 's', 't', n, 300, repeat('x', 300)::bytea, '', 0"
    " FROM generate_series({first}, {last}) n",
}
OWNER = {"outbox": "service", "inbox": "subscription"}
READ = {
    "outbox": lambda sql: outbox.claim(sql, NAME, "shop", 1000).messages,
    "inbox": lambda sql: inbox.ready(sql, NAME, 1000, list(range(PARTITIONS)), [], [])[0],
}
OTHER_READS = {
    "probe of a route": lambda sql: outbox.ready_before(sql, NAME, 10**9, 10),
    "room": lambda sql: inbox.runnable(sql, NAME, 100),
    "crowding": lambda sql: crowding.of_busiest_keys(sql, NAME, 3, 100),
    "newest": lambda sql: inbox.newest_ready(sql, NAME, 100, list(range(PARTITIONS)), ()),
    "processor": lambda sql: processors.backlog(sql, NAME, ["timer"]),
    "stall watch": lambda sql: progress.without_progress(sql, NAME),
}


class Site(ExitStack):
    def __init__(self, url):
        super().__init__()
        self.url = url
        service = Service("shop", database=url)
        service.setup()
        self.callback(service.database.engine.dispose)
        self.reader = service.database.connection("reader")
        self.callback(self.reader.close)
        self.run = self.session()

    def session(self):
        return self.enter_context(admin(self.url)).exec_driver_sql

    def read(self, table):
        return [message.seq for message in self.reader.run(READ[table])]


@pytest.fixture
def site(new_database):
    with Site(new_database("postgresql")) as site:
        yield site


def add(table, first, last=None, state=0, owner=NAME):
    return ADD[table].format(first=first, last=last or first, state=state, owner=owner)


class Explaining(Sql):
    """Counts the pages that queries read."""

    pages = 0

    def _execute(self, text, arguments):
        [[[plan]]] = super()._execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {text}", arguments).fetchall()
        self.pages += sum(pages_read(plan["Plan"]))
        return super()._execute(text, arguments)


def pages(sql, read):
    explaining = Explaining(sql.cursor, sql.dialect, sql.driver)
    read(explaining)
    return explaining.pages


def index_entries_read(sql, index, work):
    sql.dialect.claiming(sql)
    count = f"SELECT pg_stat_get_xact_tuples_returned(CAST('{index}' AS regclass))"
    with sql.transaction():
        before = sql.value(count)
        work()
        return sql.value(count) - before


@pytest.mark.parametrize("analysed", ["never", "while all were deleted", "while full"])
def test_no_read_walks_over_the_rows_that_an_open_transaction_keeps(site, analysed):
    site.run(
        f"INSERT INTO dostavka_subscriptions (name, service, created_at, claims) VALUES ('{NAME}', '', 0, '')"
    )
    report = site.session()
    report("BEGIN ISOLATION LEVEL REPEATABLE READ")
    for table in READ:
        site.run(f"ALTER TABLE dostavka_{table} SET (autovacuum_enabled = false)")
        report(add(table, 1))  # it has even written a message
        site.run(add(table, 2, 10_000))  # over 400 pages
        if analysed == "while full":
            site.run(f"ANALYZE dostavka_{table}")
        site.run(f"DELETE FROM dostavka_{table}")
        if analysed == "while all were deleted":
            site.run(f"ANALYZE dostavka_{table}")
        site.run(add(table, 10_001, 10_003))

    # A session starts from the very beginning at first, and then once in many seconds.
    reads = READ | OTHER_READS
    found = {name: min(site.reader.run(pages, read) for _ in range(3)) for name, read in reads.items()}

    assert 0 < min(found.values()) <= max(found.values()) <= 150, found
    report("COMMIT")
    assert site.read("outbox") == site.read("inbox") == [1, 10_001, 10_002, 10_003]


def test_a_flush_does_not_walk_over_the_notes_of_earlier_ones(site):
    site.session()("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
    flusher = Flusher("me", site.reader)

    def commit_and_flush(first, last):
        """Return how many notes the flush has come upon."""
        site.run(
            f"INSERT INTO dostavka_unflushed SELECT 'me', n, '', 0 FROM generate_series({first}, {last}) n"
        )
        for seq in range(first, last + 1):
            flusher.end_lazy_commit(60, seq)
        return site.reader.run(index_entries_read, "dostavka_unflushed_pkey", flusher.flush)

    assert [commit_and_flush(11, 1000), commit_and_flush(1001, 1005)] == [990, 5]
    assert site.run("SELECT sum(messages) FROM dostavka_handled").scalar() == 995


def test_trimming_does_not_walk_over_its_earlier_batches(site, monkeypatch):
    monkeypatch.setattr(history, "TRIMMED_AT_ONCE", 10)
    site.session()("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
    site.run(
        "INSERT INTO dostavka_sent (service, seq, at, id, type, body)"
        f" SELECT '{NAME}', n, n / 3, n, 't', '' FROM generate_series(1, 300) n"
    )
    so_far = history.Progress()

    def trim():
        site.reader.run(history.trim, history.SENT, NAME, 0, so_far)

    entries = [site.reader.run(index_entries_read, "dostavka_sent_pkey", trim) for _ in range(30)]

    assert 0 < max(entries) < 100
    assert site.run("SELECT count(*) FROM dostavka_sent").scalar() == 0


@pytest.mark.parametrize("table", READ)
def test_a_read_finds_all_that_is_ready_whatever_made_it_so_and_however_late(site, table):
    chance = random.Random(1)
    name, owner = f"dostavka_{table}", OWNER[table]
    writers = [site.session() for _ in range(4)]
    for writer in writers:
        writer("BEGIN")

    def any_row(condition):
        return f"seq = (SELECT seq FROM {name} WHERE {condition} ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)"

    lengths = set()
    for seq in chance.sample(range(1, 100_000), 400):
        statements = [
            add(table, seq),
            f"SAVEPOINT nested; {add(table, seq)}; RELEASE nested",
            add(table, seq, state=2),
            add(table, seq, owner="former"),
            f"UPDATE {name} SET state = 0 WHERE {any_row('state = 2')}",
            f"UPDATE {name} SET seq = {seq} WHERE {any_row('state = 0')}",
            f"UPDATE {name} SET {owner} = '{NAME}' WHERE {any_row(f'{owner} <> {NAME!r}')}",
            *[f"DELETE FROM {name} WHERE {any_row('state = 0')}"] * 4,
            *["COMMIT AND CHAIN"] * 4,
            "ROLLBACK AND CHAIN",
        ]
        chance.choice(writers)(chance.choice(statements))
        ready = site.run(f"SELECT seq FROM {name} WHERE {owner} = '{NAME}' AND state = 0 ORDER BY seq")
        expected = ready.scalars().all()
        assert site.read(table) == expected
        lengths.add(len(expected))
    assert lengths >= {0, 1, 2, 3}


def test_a_transaction_that_reads_between_its_own_writes_hides_none_of_them(site):
    def write_and_read(sql):
        with sql.transaction():
            sql.script(add("outbox", 9))
            site.run(add("outbox", 10))  # a later transaction ends first
            READ["outbox"](sql)
            sql.script(add("outbox", 1))

    site.reader.run(write_and_read)

    assert site.read("outbox") == [1, 9, 10]


@pytest.mark.chaos
def test_rows_that_are_copied_back_from_a_dump_are_found(site):
    site.run(add("outbox", 1))
    site.run("CREATE TABLE dump AS SELECT * FROM dostavka_outbox; DELETE FROM dostavka_outbox")
    assert site.read("outbox") == []

    site.run("INSERT INTO dostavka_outbox SELECT * FROM dump")

    until(lambda: site.read("outbox") == [1], 60)
