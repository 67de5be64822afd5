"""The servers and tables of one run, and what can be seen in them. None of this passes through a proxy."""

import json
import subprocess

import pika
from sqlalchemy import create_engine, text

from tests import servers
from tests.chaos.fleet import APP, spawn
from tests.world import _IDENTITY

DUMPS = (
    "SELECT state, count(*), min(seq), max(attempts), max(error) FROM dostavka_outbox GROUP BY state",
    "SELECT state, count(*), min(seq), max(attempts), max(error) FROM dostavka_inbox GROUP BY state",
    "SELECT seq, state, message_key, attempts, suspicion, reason, error FROM dostavka_inbox ORDER BY seq LIMIT 10",
    "SELECT owner, message_key, seq FROM dostavka_holds ORDER BY seq LIMIT 10",
    "SELECT name, relay, relay_until FROM dostavka_services",
    "SELECT subscription, process, wanted_by, count(*) FROM dostavka_leases GROUP BY 1, 2, 3",
    "SELECT * FROM dostavka_slowdowns",
    "SELECT id, seen_at, report FROM dostavka_processes ORDER BY seen_at DESC LIMIT 10",
)


class Site:
    def __init__(self, dialect, has_broker, namespace, folder, cleanup, lent=None):
        """`lent` gives the URLs of a database server and a broker, for a run that crashes neither."""
        self.namespace = namespace
        self.servers = {}
        if lent is None:
            kinds = {"database": {"postgresql": servers.Postgres, "mysql": servers.MariaDB}.get(dialect)}
            kinds["broker"] = servers.RabbitMQ if has_broker else None
            self.servers = {name: kind() for name, kind in kinds.items() if kind}
            for server in reversed(self.servers.values()):
                cleanup.callback(server.close)
                server.launch()
            lent = {name: server.start().url for name, server in self.servers.items()}
        self.reachable = set(lent)
        self.broker = lent.get("broker")

        def database(name):
            if dialect == "sqlite":
                return f"sqlite:///{folder}/{name}.db"
            url = servers.create_database(lent["database"])
            if not self.servers:
                cleanup.callback(servers.drop_database, url)
            return url

        self.urls = {"producer": database("producer")}
        self.urls["consumer"] = database("consumer") if has_broker else self.urls["producer"]
        self.engines = {name: create_engine(url, pool_pre_ping=True) for name, url in self.urls.items()}
        for engine in self.engines.values():
            cleanup.callback(engine.dispose)
        self._dialect = dialect

    def prepare(self, keys, settings):
        with self.engines["producer"].begin() as connection:
            connection.exec_driver_sql(
                "CREATE TABLE accounts (name varchar(20) PRIMARY KEY, version integer)"
            )
            connection.exec_driver_sql(
                "CREATE TABLE facts (token varchar(20), account varchar(20), version integer, parts integer,"
                " writer varchar(20))"
            )
            names = [{"name": f"a{index}"} for index in range(keys)]
            connection.execute(text("INSERT INTO accounts VALUES (:name, 0)"), names)
        with self.engines["consumer"].begin() as connection:
            connection.exec_driver_sql(
                f"CREATE TABLE effects (id {_IDENTITY[self._dialect]}, account varchar(20), token varchar(20),"
                " part integer)"
            )
        for setup in [
            spawn(["dostavka", "setup", APP], settings(name), subprocess.PIPE) for name in self.urls
        ]:
            output = setup.communicate()[0]
            if setup.returncode:
                raise RuntimeError(f"dostavka setup failed: {output.decode()}")
        if "broker" in self.servers:
            self.servers["broker"].save_queues()

    def rows(self, service, statement):
        with self.engines[service].connect() as connection:
            return connection.exec_driver_sql(statement).all()

    def number(self, service, statement):
        return int(self.rows(service, statement)[0][0] or 0)

    def committed(self):
        return self.number("producer", "SELECT sum(parts) FROM facts")

    def effects(self):
        return self.number("consumer", "SELECT count(*) FROM effects")

    def stored(self, where=""):
        return self.number("producer", f"SELECT count(*) FROM dostavka_outbox {where}") + self.number(
            "consumer", f"SELECT count(*) FROM dostavka_inbox {where}"
        )

    def dead_letters(self):
        return self.stored("WHERE state = 2")

    def queued(self):
        """What a consumer holds unacknowledged shows here only once it has gone."""
        if self.broker is None:
            return 0
        with pika.BlockingConnection(pika.URLParameters(self.broker)) as connection:
            queue = connection.channel().queue_declare(f"{self.namespace}.consumer", passive=True)
            return queue.method.message_count

    def leader(self):
        """The process id of the relay that holds the lease."""
        rows = self.rows(
            "producer", "SELECT report FROM dostavka_processes p JOIN dostavka_services s ON s.relay = p.id"
        )
        return json.loads(rows[0][0])["pid"] if rows else None

    def dump(self):
        lines = []
        for service in self.urls if self.broker else ["consumer"]:
            for statement in DUMPS:
                if rows := self.rows(service, statement):
                    lines += [f"{service}: {statement}", *(f"    {str(row)[:400]}" for row in rows)]
        return "\n".join([*lines, f"ready at the broker: {self.queued()}"])
