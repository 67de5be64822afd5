"""Finds the head of an outbox or an inbox, its first ready row, without walking over the deleted rows before it.

PostgreSQL keeps a deleted row while any older transaction is open. Behind a long report or a `pg_dump`,
a read from the start of the index would thus visit every message that was handled since that began.

To go on from the last number read would be wrong. Lower numbers become ready when a transaction commits
late, and with every retry, replay and released hold. So each row notes in `readied_by` which transaction
made it ready, and a session keeps a bookmark: the head that it last found, and the snapshot in which it
did. A ready row below that head must come from a transaction that the snapshot did not show, and an
index gives just those rows.

The bookmark is a setting of the server's session. So it ends with a crash or a failover, after which it
could be wrong, and behind a pooler it is right for whichever client has the session next.
"""

from collections.abc import Callable, Iterator

from dostavka.store.records import LOWEST_SEQ, State

OWNER_COLUMNS = {"outbox": "service", "inbox": "subscription"}

# In all of these, HOME stands for the schema of the tables.
_NOTE_READIED = """
CREATE OR REPLACE FUNCTION HOME.dostavka_note_readied() RETURNS trigger LANGUAGE plpgsql AS $body$
BEGIN
    NEW.readied_by = txid_current();
    RETURN NEW;
END $body$"""

# A trigger, so that it also sees what an earlier release or an operator's own SQL makes ready.
_ON_READIED = """
CREATE TRIGGER dostavka_readied BEFORE UPDATE OF {owner}, state, seq ON HOME.dostavka_{table}
FOR EACH ROW WHEN (NEW.state = {ready}) EXECUTE FUNCTION HOME.dostavka_note_readied()"""

# STABLE makes it use the snapshot of the statement that calls it, so nothing can commit between the two.
#
# Rows that are copied back from a dump bring an old `readied_by` with them. To find even those, it starts
# from the very beginning every ten seconds, or less often if that would take over a hundredth of the time.
#
# The index has a hash of the owner, and the other conditions are hidden by IS TRUE. Whatever the
# statistics say, the planner then cannot confuse this index with the table's key, here or elsewhere.
# OFFSET 0 makes it search the index once for each range of transactions.
#
# A snapshot does not list its own transaction as unfinished, so one that has written leaves no bookmark.
_HEAD = """
CREATE OR REPLACE FUNCTION HOME.dostavka_{table}_head(the_owner text) RETURNS bigint LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $body$
DECLARE
    setting text = 'dostavka.{table}_' || encode(sha256(textsend('HOME ' || the_owner)), 'hex');
    bookmark text[] = nullif(current_setting(setting, true), '');
    head bigint = bookmark[1];
    seen txid_snapshot = bookmark[2];
    expires_at double precision = bookmark[3];
    began_at double precision = date_part('epoch', clock_timestamp());
    is_usable boolean = coalesce(began_at < expires_at, false);
BEGIN
    IF is_usable THEN
        SELECT least(head, min(readied.seq)) INTO head FROM (
            SELECT txid_snapshot_xmax(seen), 9223372036854775807
            UNION ALL
            SELECT unfinished, unfinished FROM txid_snapshot_xip(seen) unfinished
        ) unseen (low, high), LATERAL (
            SELECT seq FROM HOME.dostavka_{table}
            WHERE hashtext({owner}) = hashtext(the_owner) AND readied_by BETWEEN low AND high
                AND ({owner} = the_owner AND state = {ready}) IS TRUE
            OFFSET 0
        ) readied;
    ELSE
        head = {lowest};
    END IF;
    SELECT seq INTO head FROM HOME.dostavka_{table}
    WHERE {owner} = the_owner AND state = {ready} AND seq >= head ORDER BY seq LIMIT 1;
    IF NOT is_usable THEN
        expires_at = began_at + greatest(10, 100 * (date_part('epoch', clock_timestamp()) - began_at));
    END IF;
    IF txid_current_if_assigned() IS NULL THEN
        bookmark = ARRAY[head::text, txid_current_snapshot()::text, expires_at::text];
        setting = set_config(setting, bookmark::text, false);
    END IF;
    RETURN head;
END $body$"""

_OF_EACH_TABLE = (
    # In two steps, so that the rows which are there already are not rewritten.
    "ALTER TABLE HOME.dostavka_{table} ADD COLUMN readied_by bigint",
    "ALTER TABLE HOME.dostavka_{table} ALTER readied_by SET DEFAULT txid_current()",
    "CREATE INDEX dostavka_{table}_readied ON HOME.dostavka_{table} (hashtext({owner}), readied_by)",
    _ON_READIED,
    _HEAD,
)

CREATE = (
    _NOTE_READIED,
    *(
        statement.format(table=table, owner=owner, ready=int(State.READY), lowest=LOWEST_SEQ)
        for table, owner in OWNER_COLUMNS.items()
        for statement in _OF_EACH_TABLE
    ),
)


def drop(qualified: Callable[[str], str]) -> Iterator[str]:
    """Undo `CREATE`. `qualified` is `Dialect.table`."""
    for table in OWNER_COLUMNS:
        yield f"DROP FUNCTION IF EXISTS {qualified(f'{table}_head')}"
        yield f"DROP TRIGGER IF EXISTS dostavka_readied ON {qualified(table)}"
        yield f"ALTER TABLE {qualified(table)} DROP COLUMN IF EXISTS readied_by"
    yield f"DROP FUNCTION IF EXISTS {qualified('note_readied')}"
