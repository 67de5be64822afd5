"""Given releases of PostgreSQL, whatever the system has, from the Debian suite that has each."""

import os
import shlex
from pathlib import Path

from .databases import Postgres
from .debian import loader, unpacked
from .packages import cache_folder

PROGRAMS = ("postgres", "initdb", "pg_basebackup")


class UnpackedPostgres(Postgres):
    release: str
    suite: str

    def install(self):
        # Root starts the server as `nobody`, who may not enter root's home.
        cache = Path("/var/cache/dostavka-tests") if os.geteuid() == 0 else cache_folder()
        root = cache / f"postgresql-{self.release}"
        programs = Path(f"usr/lib/postgresql/{self.release}/bin")

        def wrap_programs(draft):
            """Put a script in each program's place, since initdb starts the server by its path."""
            start = shlex.join(str(word).replace(str(draft), str(root)) for word in loader(draft))
            for name in PROGRAMS:
                script = draft / programs / name
                script.rename(script.with_suffix(".real"))
                script.write_text(f'#!/bin/sh\nexec {start} "$0.real" "$@"\n')
                script.chmod(0o755)

        return unpacked(root, self.suite, [f"postgresql-{self.release}"], wrap_programs) / programs


class Postgres13(UnpackedPostgres):
    release, suite = "13", "bullseye"


class Postgres15(UnpackedPostgres):
    release, suite = "15", "bookworm"


class Postgres18(UnpackedPostgres):
    release, suite = "18", "sid"
