"""The effect of every stack: one upsert into a row per key, which shows loss, repeats and disorder."""

from sqlalchemy import Connection, text

from .job import Job

SCHEMA = """
CREATE TABLE tally (
    key text PRIMARY KEY, seen int, first_number int, last_number int, total bigint, disorder int
)"""

RECEIPTS = "CREATE TABLE receipts (id text PRIMARY KEY)"
RECEIPT = "INSERT INTO receipts VALUES (%s) ON CONFLICT DO NOTHING"

MYSQL_SCHEMA = SCHEMA.replace("key text", "`key` varchar(20)")
MYSQL_UPSERT = """
INSERT INTO tally VALUES (:key, 1, :number, :number, :number, 0) ON DUPLICATE KEY UPDATE
    seen = seen + 1, total = total + :number, disorder = disorder + (:number <> last_number + 1),
    last_number = :number"""

_MERGE = """
ON CONFLICT (key) DO UPDATE SET
    seen = tally.seen + excluded.seen,
    last_number = excluded.last_number,
    total = tally.total + excluded.total,
    disorder = tally.disorder + excluded.disorder
        + CAST(excluded.first_number <> tally.last_number + 1 AS int)"""

COLUMNS = ("keys", "seen", "firsts", "lasts", "totals", "disorder")


def upsert_one(key: str, number: str) -> str:
    """Return the statement for one event, given the driver's two placeholders."""
    number = f"CAST({number} AS int)"
    return f"INSERT INTO tally VALUES ({key}, 1, {number}, {number}, {number}, 0) {_MERGE}"


def insertable_view() -> list[str]:
    """Return the DDL of `changes`, a view that turns each inserted row into the upsert.

    An ORM handler adds one object, and the database does the same work for it as for the other stacks.
    """
    return [
        "CREATE SEQUENCE change_ids",
        "CREATE VIEW changes AS SELECT CAST(0 AS bigint) AS id, key, last_number AS number FROM tally",
        "ALTER VIEW changes ALTER id SET DEFAULT nextval('change_ids')",
        f"""CREATE FUNCTION count_change() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {upsert_one("NEW.key", "NEW.number")}; RETURN NEW; END $$""",
        "CREATE TRIGGER counted INSTEAD OF INSERT ON changes FOR EACH ROW EXECUTE FUNCTION count_change()",
    ]


def upsert_many(placeholder: str) -> str:
    """Return the statement for what `fold` returns, given a pattern such as `:{}`."""
    arrays = ", ".join(
        f"CAST({placeholder.format(name)} AS {'text' if name == 'keys' else 'int'}[])" for name in COLUMNS
    )
    return f"INSERT INTO tally SELECT * FROM unnest({arrays}) {_MERGE}"


def fold(events) -> dict[str, list]:
    """Reduce (key, number) pairs to a row per key, as one statement may not update a row twice."""
    rows = {}
    for key, number in events:
        if row := rows.get(key):
            _, seen, first, last, total, disorder = row
            rows[key] = key, seen + 1, first, number, total + number, disorder + (number != last + 1)
        else:
            rows[key] = key, 1, number, number, number, 0
    return dict(zip(COLUMNS, map(list, zip(*rows.values(), strict=True)), strict=True))


def empty_row(first_number: int) -> dict[str, int]:
    """Return the columns of a key's row before its first event is counted."""
    return {"seen": 0, "first_number": first_number, "last_number": 0, "total": 0, "disorder": 0}


def count(row, number: int) -> None:
    """Do to an object with the table's columns what the upsert does to a row."""
    row.disorder += number != row.last_number + 1
    row.seen += 1
    row.total += number
    row.last_number = number


def progress(connection: Connection) -> int:
    return int(connection.scalar(text("SELECT coalesce(sum(seen), 0) FROM tally")))


def faults(connection: Connection, job: Job) -> dict[str, int]:
    """Compare the table with what events 0 to `job.stop` must have made of it."""
    expected = dict(map(job.event, range(max(0, job.stop - job.keys), job.stop)))
    rows = {row.key: row for row in connection.execute(text("SELECT * FROM tally"))}
    found = {"lost": sum(expected[key] for key in expected.keys() - rows), "repeated": 0, "disorder": 0}
    for key, row in rows.items():
        sent = expected.get(key, 0)
        swapped = row.seen == sent and row.total != sent * (sent + 1) // 2  # A repeat hides a loss.
        found["lost"] += max(0, sent - row.seen) + swapped
        found["repeated"] += max(0, row.seen - sent) + swapped
        found["disorder"] += row.disorder + (row.first_number != 1)
    return found
