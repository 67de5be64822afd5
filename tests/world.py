"""Services on real servers, with a table of effects to check them by."""

import contextlib
from collections import defaultdict

from sqlalchemy import create_engine, text

from dostavka import Event, Retry, Service
from dostavka.store.records import State
from tests.waiting import until

QUICKLY = Retry(attempts=3, delay=0.01)

_IDENTITY = {
    "postgresql": "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "sqlite": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "mysql": "bigint AUTO_INCREMENT PRIMARY KEY",
}


class Step(Event, type="test.step", key="key"):
    key: str
    n: int
    note: str = ""


class Other(Event, type="test.other", key="key"):
    key: str
    n: int


class Rollback(Exception):
    pass


def record(message, ctx, work):
    """The effect of most tests' handlers. A repeat shows as a second row."""
    work.execute(
        "INSERT INTO effects (subscription, effect_key, n) VALUES (:subscription, :key, :n)",
        subscription=ctx.subscription.name,
        key=message.key,
        n=message.n,
    )


class World:
    """With a broker each service has a database of its own; without one they share."""

    def __init__(self, stack, broker, namespace, new_database):
        self.stack = stack
        self.broker = broker
        self.namespace = namespace
        self.cleanup = contextlib.ExitStack()
        self._new_database = new_database
        self._urls = {}
        self._engines = {}

    def url(self, name):
        """The URL of a service's database, which has an `effects` table."""
        name = name if self.broker else ""
        if name not in self._urls:
            self._urls[name] = url = self._new_database(self.stack.dialect)
            options = {"timeout": 30} if self.stack.dialect == "sqlite" else {}
            self._engines[url] = engine = create_engine(url, connect_args=options, pool_pre_ping=True)
            self.cleanup.callback(engine.dispose)
            with engine.begin() as connection:
                connection.exec_driver_sql(
                    f"CREATE TABLE effects (id {_IDENTITY[self.stack.dialect]}, subscription varchar(100),"
                    " effect_key varchar(300), n integer)"
                )
        return self._urls[name]

    def engine(self, service):
        """The test's own engine on a service's database."""
        return self._engines[self.url(service.name)]

    def service(self, name, **options):
        """A second call with one name gives another instance of that service."""
        database = self.cleanup.enter_context(self.stack.database(self.url(name)))
        return Service(
            name, **{"database": database, "broker": self.broker, "namespace": self.namespace} | options
        )

    def on(self, service, *contracts, batch=False, **options):
        declare = (service.on_batch if batch else service.on)(*contracts, **options)
        return lambda function: declare(self.stack.handler(function))

    def subscriber(self, name="catalog", *contracts, **options):
        """A service that records the effect of every message."""
        service = self.service(name, **options)
        self.on(service, *contracts or (Step,))(record)
        return service

    def start(self, *services, only=None):
        """Set all the services up, then start them. Returns the last one's runtime."""
        for service in services:
            service.setup()
        return [self.cleanup.enter_context(service.start(only)) for service in services][-1]

    def transaction(self, service):
        return self.stack.transaction(service)

    def publish(self, service, *events):
        with self.transaction(service) as work:
            return work.call("publish_many", events)

    def query(self, service, statement, **values):
        with self.engine(service).begin() as connection:
            result = connection.execute(text(statement), values)
            return [tuple(row) for row in result] if result.returns_rows else result.rowcount

    def effects(self, service, subscription=None):
        """Each key's numbers, in the order in which they took effect."""
        found = defaultdict(list)
        statement = "SELECT effect_key, n FROM effects WHERE subscription = :name ORDER BY id"
        for key, n in self.query(service, statement, name=subscription or service.name):
            found[key].append(n)
        return dict(found)

    def expect(self, service, effects, subscription=None, timeout=30):
        """Wait until the effects are exactly these."""
        until(
            lambda: self.effects(service, subscription) == effects,
            timeout,
            lambda: f"the effects are {str(self.effects(service, subscription))[:1500]}",
        )

    def count(self, service, table, state=None):
        """The rows of the service's own inbox or outbox."""
        owned = (
            "service = :name"
            if table == "outbox"
            else "subscription IN (SELECT name FROM dostavka_subscriptions WHERE service = :name)"
        )
        where = "" if state is None else f" AND state = {int(state)}"
        return self.query(
            service, f"SELECT count(*) FROM dostavka_{table} WHERE {owned}{where}", name=service.full_name
        )[0][0]

    def wait_dead(self, service, count=1, table="inbox"):
        until(lambda: self.count(service, table, State.DEAD) == count)


def steps(keys, each, start=0):
    """Interleaved events, and the effects that they should have."""
    names = [f"k{index}" for index in range(keys)]
    events = [Step(key=name, n=n) for n in range(start, start + each) for name in names]
    return events, {name: list(range(start + each)) for name in names}
