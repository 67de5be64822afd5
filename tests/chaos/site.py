"""The servers and tables of one run, and what can be seen in them. No fault strikes these connections."""

import json

import pika
from sqlalchemy import create_engine, make_url, text

from tests import servers
from tests.stacks import STACKS
from tests.world import _IDENTITY

DUMPS = (
    "SELECT state, count(*), min(seq), max(attempts), max(error) FROM dostavka_outbox GROUP BY state",
    "SELECT state, count(*), min(seq), max(attempts), max(error) FROM dostavka_inbox GROUP BY state",
    "SELECT seq, state, message_key, attempts, suspicion, reason, error FROM dostavka_inbox ORDER BY seq LIMIT 10",
    "SELECT owner, message_key, seq FROM dostavka_holds ORDER BY seq LIMIT 10",
    "SELECT name, relay, relay_until FROM dostavka_services",
    "SELECT subscription, process, wanted_by, count(*) FROM dostavka_leases GROUP BY 1, 2, 3",
    "SELECT * FROM dostavka_slowdowns",
    "SELECT * FROM dostavka_retiring",
    "SELECT id, seen_at, report FROM dostavka_processes ORDER BY seen_at DESC LIMIT 10",
)


def own_servers(plan, dialect):
    """The broker comes first, since it is the slowest to boot."""
    found = {}
    if plan.transport == "rabbitmq":
        found["broker"] = servers.RabbitCluster(plan.nodes, kind=servers.chosen("rabbitmq", plan.rabbitmq))
    if dialect == "mysql":
        found["database"] = servers.chosen("mysql")()
    elif dialect == "postgresql":
        kind = servers.chosen("postgres")
        found["database"] = servers.SynchronousPair(kind) if "promote-standby" in plan.kinds else kind()
    return found


class Site:
    def __init__(self, plan, namespace, folder, cleanup, lent=None):
        """`lent` gives the URLs of a database server and a broker, for a run that crashes neither."""
        self.namespace = namespace
        self._dialect = next(stack.dialect for stack in STACKS if stack.name == plan.stack)
        self._cleanup = cleanup
        self._database_proxies = []
        self.servers = {} if lent else own_servers(plan, self._dialect)
        for server in self.servers.values():
            cleanup.callback(server.close)
            server.launch()
        for server in self.servers.values():
            server.start()

        self.brokers = []
        """The URL of each node."""
        if lent:
            self.brokers = [lent["broker"]]
        elif "broker" in self.servers:
            self.brokers = self.servers["broker"].urls
        self.parts = set(lent or self.servers)
        """What the run has for faults to strike."""
        if isinstance(self.servers.get("database"), servers.SynchronousPair):
            self.parts.add("standby")

        def database(name):
            if self._dialect == "sqlite":
                return f"sqlite:///{folder}/{name}.db"
            if lent:
                url = servers.create_database(lent["database"])
                cleanup.callback(servers.drop_database, url)
                return url
            return servers.create_database(self.servers["database"].url)

        self._databases = {"producer": database("producer")}
        self._databases["consumer"] = database("consumer") if self.brokers else self._databases["producer"]
        self.urls = {name: self.way_to_database(name)[0] for name in self._databases}
        self.engines = {name: create_engine(url, pool_pre_ping=True) for name, url in self.urls.items()}
        for engine in self.engines.values():
            cleanup.callback(engine.dispose)

    def way_to_database(self, service):
        """Return a URL that leads to whichever server is the primary, and the new proxies on that way."""
        url = self._databases[service]
        if self._dialect == "sqlite":
            return url, []
        proxy = self._cleanup.enter_context(servers.Proxy.to(url))
        self._database_proxies.append(proxy)
        return proxy.through(url), [proxy]

    def way_to_broker(self, first):
        """Return a URL for each node, beginning with the one at `first`, and the new proxies on those ways."""
        urls = [self.brokers[(first + step) % len(self.brokers)] for step in range(len(self.brokers))]
        proxies = [self._cleanup.enter_context(servers.Proxy.to(url)) for url in urls]
        return [proxy.through(url) for proxy, url in zip(proxies, urls, strict=True)], proxies

    def follow_the_primary(self):
        """Move the database's address to the promoted server, as a virtual IP address would."""
        primary = make_url(self.servers["database"].url)
        for proxy in self._database_proxies:
            proxy.target = (primary.host, primary.port)

    def create_tables(self, keys):
        with self.engines["producer"].begin() as connection:
            connection.exec_driver_sql(
                "CREATE TABLE accounts (name varchar(20) PRIMARY KEY, version integer)"
            )
            connection.exec_driver_sql(
                "CREATE TABLE facts (token varchar(20), account varchar(20), version integer, parts integer,"
                " writer varchar(20))"
            )
            connection.exec_driver_sql("CREATE TABLE notes (token varchar(20))")
            names = [{"name": f"a{index}"} for index in range(keys)]
            connection.execute(text("INSERT INTO accounts VALUES (:name, 0)"), names)
        with self.engines["consumer"].begin() as connection:
            connection.exec_driver_sql(
                f"CREATE TABLE effects (id {_IDENTITY[self._dialect]}, account varchar(20), token varchar(20),"
                " part integer)"
            )
            connection.exec_driver_sql("CREATE TABLE kept_notes (token varchar(20))")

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
        """Notes are kept as dead letters while no worker handles them, but must not hold their keys."""
        return self.stored("WHERE state = 2 AND type <> 'account.noted'")

    def keys_held_by_notes(self):
        return self.number(
            "consumer",
            "SELECT count(*) FROM dostavka_holds h JOIN dostavka_inbox i"
            " ON i.seq = h.seq AND i.message_key = h.message_key WHERE i.state = 2 AND i.type = 'account.noted'",
        )

    def queued(self):
        """What a consumer holds unacknowledged shows here only once it has gone."""
        if not self.brokers:
            return 0
        with pika.BlockingConnection(pika.URLParameters(self.brokers[0])) as connection:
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
        for service in self.urls if self.brokers else ["consumer"]:
            for statement in DUMPS:
                if rows := self.rows(service, statement):
                    lines += [f"{service}: {statement}", *(f"    {str(row)[:400]}" for row in rows)]
        return "\n".join([*lines, f"ready at the broker: {self.queued()}"])
