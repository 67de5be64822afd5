"""The highest revision that each key has reached, for producers that keep no order."""

from dostavka.store.sql import Sql


def advance(sql: Sql, subscription: str, key: str, revision: int) -> bool:
    """Record a revision if it is the highest yet. Otherwise count it as skipped and return False."""
    row = "subscription = :subscription AND message_key = :key"
    values = {"subscription": subscription, "key": key, "revision": revision}
    if sql.run(
        f"UPDATE {{revisions}} SET revision = :revision WHERE {row} AND revision < :revision", **values
    ):
        return True
    if sql.run(f"UPDATE {{revisions}} SET skipped = skipped + 1 WHERE {row}", **values):
        return False
    sql.run(
        "INSERT INTO {revisions} (subscription, message_key, revision) VALUES (:subscription, :key, :revision)",
        **values,
    )
    return True
