"""Database servers, and a fresh database on one of them for each test."""

import contextlib
import secrets
import signal

from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.exc import OperationalError

from .packages import ensure
from .process import PASSWORD, USER, Server


class Postgres(Server):
    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to leave.
    refuses_root = True

    def __init__(self, fsync=False, settings=None):
        super().__init__()
        self.url = f"postgresql+psycopg://{USER}:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.programs = self.install()
        self.settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 400,
            "fsync": "on" if fsync else "off",
            "dynamic_shared_memory_type": "mmap",  # In the folder, so a crash leaves nothing in /dev/shm.
            **(settings or {}),
        }

    def install(self):
        return ensure("postgresql").resolve().parent

    def prepare(self):
        password = self.write("password", PASSWORD)
        # md5 checks the password without SCRAM's cost on every connection.
        options = ["--auth=md5", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self.run(self.programs / "initdb", *options, f"--username={USER}", f"--pwfile={password}", "data")

    def command(self):
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [self.programs / "postgres", "-D", self.folder / "data", *settings]

    def probe(self):
        with admin(self.url):
            pass

    def close(self):
        if self.running:
            self.process.send_signal(signal.SIGQUIT)  # Unlike SIGKILL, it frees the System V segment.
            self.process.wait()
        super().close()


class MariaDB(Server):
    refuses_root = True

    def __init__(self):
        super().__init__()
        self.url = f"mysql+pymysql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/mysql"
        self.program = ensure("mariadb-server")

    def prepare(self):
        self.run("mariadb-install-db", *self._storage(), "--skip-test-db", "--skip-name-resolve")
        self.write("init.sql", f"GRANT ALL ON *.* TO '{USER}'@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n")

    def command(self):
        return [
            self.program,
            *self._storage(),
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            f"--socket={self.folder}/socket",
            f"--init-file={self.folder}/init.sql",
            "--skip-name-resolve",
            "--max-connections=400",
            "--character-set-server=utf8mb4",
        ]

    def probe(self):
        with admin(self.url):
            pass

    def _storage(self):
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            "--innodb-log-file-size=32M",
            "--innodb-flush-log-at-trx-commit=2",  # Commits survive SIGKILL, without an fsync each.
            "--debug-no-sync",
        ]


def admin(url):
    return create_engine(url, isolation_level="AUTOCOMMIT", poolclass=NullPool).connect()


def create_database(admin_url):
    """Create an empty database on a PostgreSQL, MySQL or MariaDB server and return its URL."""
    name = f"test_{secrets.token_hex(6)}"
    with admin(admin_url) as connection:
        connection.execute(text(f"CREATE DATABASE {name}"))
    return make_url(admin_url).set(database=name).render_as_string(hide_password=False)


def drop_database(url):
    """Drop a database, ending any connections to it."""
    url = make_url(url)
    if url.get_backend_name() == "postgresql":
        with admin(url.set(database="postgres")) as connection:
            connection.execute(text(f"DROP DATABASE IF EXISTS {url.database} WITH (FORCE)"))
        return
    with admin(url.set(database="information_schema")) as connection:
        users = connection.scalars(text("SELECT id FROM processlist WHERE db = :db"), {"db": url.database})
        for user in users.all():
            with contextlib.suppress(OperationalError):  # It has left since.
                connection.execute(text(f"KILL {user}"))
        connection.execute(text(f"DROP DATABASE IF EXISTS {url.database}"))
