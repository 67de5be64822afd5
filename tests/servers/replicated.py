"""PostgreSQL with a standby."""

import os
import signal

from sqlalchemy import text

from tests.waiting import until

from .databases import Postgres, admin
from .process import Disposable


class Standby(Postgres):
    """A streaming replica of another server."""

    def __init__(self, primary):
        self.primary = primary
        super().__init__()

    def install(self):
        return self.primary.programs

    def prepare(self):
        source = self.primary.url.replace("+psycopg", "")
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self.run(self.programs / "pg_basebackup", f"--dbname={source}", "--pgdata=data", *options)


class SynchronousPair(Disposable):
    """A primary that confirms no commit until its standby has it. `crash` and `start` act on the primary."""

    def __init__(self, kind=Postgres):
        self.primary = kind()
        self.standby = None

    @property
    def url(self):
        return self.primary.url

    def launch(self):
        self.primary.launch()

    def start(self):
        """Return once the standby has all that the primary has, so that it may be promoted."""
        self.primary.start()
        if self.standby is None:
            # Standbys copy these, so a promoted one confirms nothing until it has a standby of its own.
            self._ask("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self._ask("ALTER SYSTEM SET wal_retrieve_retry_interval = '200ms'")
            self._ask("ALTER SYSTEM SET wal_keep_size = '1GB'")
            self._ask("SELECT pg_reload_conf()")
            self.standby = Standby(self.primary)
            self.standby.start()
        written = self._ask("SELECT CAST(pg_current_wal_flush_lsn() AS text)")
        has_caught_up = f"SELECT sync_state = 'sync' AND flush_lsn >= '{written}' FROM pg_stat_replication"
        until(lambda: self._ask(has_caught_up), 120, lambda: self.standby.log[-3000:])
        return self

    def crash(self):
        self.primary.crash()

    def stall_replication(self):
        """Freeze the sender until the primary dies. What is committed meanwhile never reaches the standby."""
        os.kill(self._ask("SELECT pid FROM pg_stat_replication"), signal.SIGSTOP)

    def fail_over(self):
        """Kill the primary for good, and promote the standby. `start` then gives that one a standby."""
        self.primary.crash()
        self.primary.close()
        self.primary, self.standby = self.standby, None
        if not self._ask("SELECT pg_promote(wait_seconds => 120)"):
            raise RuntimeError(f"The standby was not promoted:\n{self.primary.log[-3000:]}")

    def close(self):
        for server in filter(None, (self.standby, self.primary)):
            server.close()

    def _ask(self, statement):
        with admin(self.url) as connection:
            result = connection.execute(text(statement))
            return result.scalar() if result.returns_rows else None
