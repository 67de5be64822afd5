"""What the database server knows of its own connections."""

from dostavka.store.sql import Sql

# No statement text is read: it may hold the application's data.
_OLD = {
    "postgresql": (
        "SELECT pid, date_part('epoch', clock_timestamp() - xact_start) AS age FROM pg_stat_activity"
        " WHERE datname = current_database() AND backend_type = 'client backend'"
        " AND pid <> pg_backend_pid() AND xact_start IS NOT NULL",
        "SELECT pg_terminate_backend({})",
    ),
    "mysql": (
        "SELECT p.id, TIMESTAMPDIFF(SECOND, t.trx_started, CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', 'SYSTEM')) AS age"
        " FROM information_schema.innodb_trx t JOIN information_schema.processlist p"
        " ON p.id = t.trx_mysql_thread_id WHERE p.db = DATABASE() AND p.id <> CONNECTION_ID()",
        "KILL {}",
    ),
}


def old_transactions(sql: Sql, seconds: float) -> list[tuple[int, float, str]] | None:
    """The connection and age of the oldest, and the statement that ends each. None if the database cannot say."""
    if sql.dialect.name not in _OLD:
        return None
    query, end = _OLD[sql.dialect.name]
    rows = sql.rows(f"{query} ORDER BY age DESC LIMIT 10")
    return [(int(pid), float(age), end.format(int(pid))) for pid, age in rows if age >= seconds]
