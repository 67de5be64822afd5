"""Oracle's MySQL, which Debian has only in its unstable suite. It is unpacked once into the cache folder."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from .databases import admin
from .packages import cache_folder, only_one, run
from .process import PASSWORD, USER, Server
from .rabbitmq4 import debian_mirror


class MySQL(Server):
    def __init__(self):
        super().__init__()
        self.url = f"mysql+pymysql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/mysql"
        self.root = cache_folder() / "mysql"
        with only_one("mysql"):
            if not self.root.exists():
                print(f"The tests need MySQL: unpacking it in {self.root}.", file=sys.stderr, flush=True)
                unpack("sid", ["mysql-server-core"], self.root)

    def prepare(self):
        self.run(*self._mysqld(), "--initialize-insecure")
        account = f"'{USER}'@'127.0.0.1'"
        self.write(
            "init.sql",
            f"CREATE USER IF NOT EXISTS {account} IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO {account};\n",
        )

    def command(self):
        return [
            *self._mysqld(),
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            "--loose-mysqlx=OFF",
            f"--socket={self.folder}/socket",
            f"--init-file={self.folder}/init.sql",
            "--skip-name-resolve",
            "--max-connections=400",
        ]

    def probe(self):
        with admin(self.url):
            pass

    def _mysqld(self):
        # The program needs a newer C library than the system's, so that library's own loader starts it.
        [loader] = self.root.glob("usr/lib/*-linux-gnu/ld-linux-*")
        return [
            loader,
            "--library-path",
            loader.parent,
            self.root / "usr/sbin/mysqld",
            "--no-defaults",
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--basedir={self.root}/usr",
            f"--datadir={self.folder}/data",
            "--secure-file-priv=NULL",
            "--performance-schema=OFF",
            "--innodb-flush-log-at-trx-commit=2",  # Commits survive SIGKILL, without an fsync each.
            "--sync-binlog=0",
        ]


def unpack(suite, packages, root):
    """Unpack packages and all that they depend on. The system's own packages and lists are not touched."""
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        folder = Path(name)
        for part in ("lists/partial", "cache/archives/partial", "root"):
            (folder / part).mkdir(parents=True)
        (folder / "status").touch()
        (folder / "sources.list").write_text(f"deb {debian_mirror()} {suite} main\n")
        settings = {
            "Dir::Etc::sourcelist": folder / "sources.list",
            "Dir::Etc::sourceparts": "-",
            "Dir::State::lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder / "cache",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        run(*apt, "update")
        run(*apt, "install", "-y", "--download-only", "--no-install-recommends", *packages)
        for archive in folder.glob("cache/archives/*.deb"):
            run("dpkg-deb", "--extract", archive, folder / "root")
        shutil.move(folder / "root", root)
