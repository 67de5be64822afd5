"""PgBouncer in transaction mode, where a client has no server session of its own."""

import signal

from sqlalchemy import make_url

from .packages import ensure
from .process import Server
from .proxy import redirect


class PgBouncer(Server):
    """`url` is `postgres_url` through the pooler. `through` does the same for other databases."""

    stop_signal = signal.SIGINT  # From 1.23, SIGTERM waits for clients to leave.
    refuses_root = True

    def __init__(self, postgres_url, settings=None):
        super().__init__()
        self.program = ensure("pgbouncer")
        self.target = make_url(postgres_url)
        self.url = self.through(postgres_url)
        self.settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "auth_type": "md5",
            "auth_file": "users",
            "max_client_conn": 400,
            "server_round_robin": 1,  # So that reliance on session state shows at once.
            **(settings or {}),
        }

    def through(self, url):
        return redirect(url, self.port)

    def prepare(self):
        self.write("users", f'"{self.target.username}" "{self.target.password or ""}"\n')
        databases = f"* = host={self.target.host} port={self.target.port or 5432}\n"
        settings = "".join(f"{name} = {value}\n" for name, value in self.settings.items())
        self.write("pgbouncer.ini", f"[databases]\n{databases}[pgbouncer]\n{settings}")

    def command(self):
        return [self.program, "pgbouncer.ini"]
