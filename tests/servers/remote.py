"""A PostgreSQL server on loopback that answers as slowly as one across a network."""

from pathlib import Path

from .databases import Postgres
from .packages import ensure, run

SOURCE = Path(__file__).resolve().parents[3] / "shared" / "tools" / "remote-database.c"
FLUSH_MICROSECONDS = 1000
REPLY_MICROSECONDS = 300


class RemotePostgres(Postgres):
    """A library that is preloaded into the server adds 1 ms to each flush and 0.3 ms to each reply."""

    def __init__(self, settings=None):
        if problem := self.problem():
            raise RuntimeError(problem)
        # The library delays fdatasync, and no other way to flush.
        super().__init__(fsync=True, settings={"wal_sync_method": "fdatasync", **(settings or {})})

    @staticmethod
    def problem():
        """Say why this server cannot be built here, or return None."""
        if SOURCE.is_file():
            return None
        return f"The remote database needs {SOURCE}, which is missing. Put the shared folder beside the checkout."

    @property
    def library(self):
        return self.folder / "remote-database.so"

    def prepare(self):
        run(ensure("gcc"), "-O2", "-shared", "-fPIC", SOURCE, "-o", self.library, "-ldl")
        self.library.chmod(0o755)  # The server may run under another account.
        super().prepare()

    def environment(self):
        return {
            "LD_PRELOAD": str(self.library),
            "FLUSH_US": str(FLUSH_MICROSECONDS),
            "RTT_US": str(REPLY_MICROSECONDS),
        }

    def wait_until_ready(self):
        super().wait_until_ready()
        # The loader only warns about a library that it cannot load, and the server would run at local speed.
        if "cannot be preloaded" in self.log:
            raise RuntimeError(
                f"PostgreSQL could not load {self.library}. Set TMPDIR to a folder that allows programs to run."
            )
