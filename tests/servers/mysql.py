"""Oracle's MySQL, which Debian has only in its unstable suite. It is unpacked once into the cache folder."""

import os

from .databases import admin
from .debian import loader, unpacked
from .packages import cache_folder
from .process import PASSWORD, USER, Server


class MySQL(Server):
    def __init__(self):
        super().__init__()
        self.url = f"mysql+pymysql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/mysql"
        self.root = unpacked(cache_folder() / "mysql", "sid", ["mysql-server-core"])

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
        return [
            *loader(self.root),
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
