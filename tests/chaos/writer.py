"""A process that changes accounts and publishes the changes, as far as the run's quota lets it."""

import contextlib
import random
import secrets
import sys
import time
from pathlib import Path

from sqlalchemy import NullPool, create_engine, text

from dostavka.errors import summary
from tests.chaos.app import SETTINGS, STACK, Credited, Debited, Noted, service

NAME = SETTINGS["name"]


class Rollback(Exception):
    pass


def change(work, rng, account):
    """Return the number of messages, notes aside. The update locks the account, which gives its changes an order."""
    token, parts = secrets.token_hex(8), rng.randint(1, 6)
    work.execute("UPDATE accounts SET version = version + 1 WHERE name = :account", account=account)
    work.execute(
        "INSERT INTO facts (token, account, version, parts, writer)"
        " VALUES (:token, :account, (SELECT version FROM accounts WHERE name = :name), :parts, :writer)",
        token=token,
        account=account,
        name=account,
        parts=parts,
        writer=NAME,
    )
    moods = rng.choices(["calm", "flaky", "slow"], [990, 10, 0.3], k=parts)
    events = [
        rng.choice([Credited, Debited])(account=account, token=token, part=part, mood=mood)
        for part, mood in enumerate(moods)
    ]
    work.publish(events[0]) if parts == 1 else work.call("publish_many", events)
    if SETTINGS["writes_notes"] and rng.random() < 0.1:
        work.execute("INSERT INTO notes (token) VALUES (:token)", token=token)
        work.publish(Noted(account=account, token=token))
    return parts


def transact(rng):
    # Half of the traffic is on a twentieth of the keys, so that writers and workers meet on them.
    keys = rng.choice([SETTINGS["keys"], max(1, SETTINGS["keys"] // 20)])
    accounts = sorted({f"a{rng.randrange(keys)}" for _ in range(rng.randint(1, 3))})
    with STACK.transaction(service) as work:
        written = sum(change(work, rng, account) for account in accounts)
        if rng.random() < 0.05:
            with contextlib.suppress(Rollback), work.savepoint():
                change(work, rng, accounts[-1])
                raise Rollback
        if rng.random() < 0.02:
            time.sleep(0.05)  # later messages commit, and are sent, before these
        if rng.random() < 0.05:
            raise Rollback
    return written


def committed():
    with create_engine(SETTINGS["database"], poolclass=NullPool).connect() as connection:
        statement = text("SELECT coalesce(sum(parts), 0) FROM facts WHERE writer = :writer")
        return int(connection.scalar(statement, {"writer": NAME}))


def main():
    quota, written, rng = Path(SETTINGS["quota"]), None, None
    print(f"{NAME} is running", flush=True)
    while True:
        try:
            if written is None:
                written = committed()
            rng = rng or random.Random(f"{SETTINGS['seed']} {NAME} {written}")
            if written < int(quota.read_text()):
                written += transact(rng)
            else:
                quota.with_name(f"{NAME}.reached").write_text(str(written))
                time.sleep(0.02)
        except Rollback:
            pass
        except Exception as error:
            # The commit may have happened. Only the table knows, and the checker goes by it too.
            print(summary(error), file=sys.stderr, flush=True)
            written = None
            time.sleep(0.2)


if __name__ == "__main__":
    main()
