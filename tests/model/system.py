"""A producer and two subscribers on one database, with two processes each, built from the real parts."""

import contextvars
import itertools
import sys
import time
from functools import cache, partial
from unittest.mock import Mock

from sqlalchemy import create_engine, event, text

from dostavka import Event, Reject, Retry, Service, topology
from dostavka.errors import BrokerUnavailable, ConnectionLost
from dostavka.handling import dispatcher, presence, runner, scheduler
from dostavka.handling.engine import Engine
from dostavka.intake import connector, feed, intake
from dostavka.operations import letters
from dostavka.relay import relay
from dostavka.runtime import parts
from dostavka.store import holds
from tests.model import actors
from tests.model.actors import Actor
from tests.model.broker import Broker
from tests.model.promises import HOPELESS, LETS_KEY_GO, TYPES
from tests.world import _IDENTITY

RETRY = Retry(attempts=3, delay=0.5, factor=1)
EMPTIED = ("outbox", "inbox", "holds")
CLEARED = (
    *EMPTIED,
    "sent",
    "receipts",
    "handled",
    "journal",
    "bindings",
    "subscriptions",
    "services",
    "processes",
    "leases",
    "claims",
    "unflushed",
    "slowdowns",
)


def contract(name):
    class Numbered(Event, type=f"model.{name}", key="key"):
        key: str
        n: int
        mood: str

    return Numbered


CONTRACTS = {name: contract(name) for name in "abcd"}


class Site:
    """What all the examples of one test share."""

    def __init__(self, url, patch):
        self.patch = patch
        self.engine = engine = create_engine(url, max_overflow=-1)
        self.is_sqlite = engine.dialect.name == "sqlite"
        if self.is_sqlite:
            event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA synchronous = OFF"))
        Service("producer", database=engine).setup()
        self._observer = create_engine(url, isolation_level="AUTOCOMMIT").connect()
        self.rows(f"CREATE TABLE effects (id {_IDENTITY[engine.dialect.name]}, name varchar(9), n integer)")
        if not self.is_sqlite:
            self.rows(f"ALTER DATABASE {engine.url.database} SET deadlock_timeout = '20ms'")
            engine.dispose()
        actors.intercept(patch, self._is_blocked)
        patch(
            scheduler, "PROCESS_LOCK", Mock()
        )  # it would make all the simulated processes wait for each other
        patch(presence, "FROZEN", 7.0)

    def _is_blocked(self, pid):
        return self.rows(f"SELECT pg_blocking_pids({pid})")[0][0]

    def rows(self, statement):
        result = self._observer.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else []

    def clear(self):
        if not self.is_sqlite:
            # A killed actor's last statement may still be waiting for a lock.
            self.rows(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
                " AND datname = current_database() AND state = 'active' AND backend_type = 'client backend'"
            )
        for table in ("effects", *(f"dostavka_{name}" for name in CLEARED)):
            self.rows(f"DELETE FROM {table}")

    def close(self):
        self._observer.close()
        self._observer.engine.dispose()
        self.engine.dispose()


@cache
def modules_that_tell_time():
    """The engine's, all of which must be on the simulated clock if a run is to be repeatable."""
    packages = ("dostavka.handling.", "dostavka.intake.", "dostavka.relay.")
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith(packages) and getattr(module, "time", None) is time
    ]


def _raise_unexpected(_, error):
    if not isinstance(error, (ConnectionLost, BrokerUnavailable)):
        raise error
    return 0.0


class Inline(connector.Connector):
    def run(self, connect):
        connect()


class Process:
    def __init__(self, service, name):
        self.service = service
        self.actors = []
        self.heart = self.engine = None
        self._presence = me = presence.Presence(
            service.full_name, [one.queue_name for one in service.handled]
        )
        me.id = name
        if not service.handled:
            self._add("relay", lambda connection: parts.relay(service, me.id, connection).step)
            return
        self.heart = self._add("heart", lambda connection: partial(me.beat, connection))
        self.heart.turn()
        if service.broker is not None:
            self._add("intake", self._take_in)
        self.engine = engine = Engine(service, me, self._connection)
        self._add("dispatcher", lambda _: engine.dispatchers[0].step, engine.dispatchers_connection)
        if engine.flusher is not None:
            self._add("flusher", lambda _: engine.flusher.step, engine.flusher_connection)
        for _ in range(service.concurrency):
            self._add("worker", lambda _: self._work)

    def _work(self):
        pool, [one] = self.engine.pool, self.engine.workers
        pool.problem = None
        pool.tidy()
        if job := one.scheduler.take():
            contextvars.copy_context().run(one.run, job)

    def _connection(self):
        return self.service.database.connection(self._presence.new_tag())

    def _take_in(self, connection):
        return intake.Intake(self.service, self.service.handled, connection, Inline(self.service.broker)).step

    def _add(self, role, build, connection=None):
        connection = connection or self._connection()
        self.actors.append(Actor(f"{role} of {self._presence.id}", build(connection), connection))
        return self.actors[-1]


class System:
    def __init__(self, site, model, has_broker, claim, released):
        site.clear()
        self.site, self.model = site, model
        self.broker = Broker(claim) if has_broker else None
        self.services = {name: self._service(name) for name in ("producer", *TYPES)}
        self.producer = self.services["producer"]
        self.clock = actors.Clock([service.database.dialect for service in self.services.values()])
        for module in modules_that_tell_time():
            site.patch(module, "time", self.clock)
        # Every turn is a step, whatever the clock says, and a failure is the actor's to judge.
        site.patch(feed.Feed, "due_at", 0.0)
        site.patch(feed.Backoff, "failed", _raise_unexpected)
        # Small, so that a handful of messages spans several claims and several releases.
        site.patch(relay, "CLAIM", claim)
        site.patch(dispatcher, "READ_AHEAD", claim)
        site.patch(runner.Runner, "waiter", lambda _: actors.Waiter())
        site.patch(holds, "_PARK_AHEAD", claim)
        site.patch(holds, "RELEASED_AT_ONCE", released)
        self._numbers = itertools.count()
        self.processes = []
        self.errands = []
        """The actors of an operator's commands and of a deployment."""
        for name in ("producer", "early"):
            self.set_up(name)
            self.deploy(name)

    def _service(self, name):
        service = Service(name, database=self.site.engine, concurrency=2)
        service.broker = self.broker
        service.wakeups.signal_others = lambda *_: None  # only a hint, and sent by a thread
        for kind in TYPES.get(name, ""):
            declare, handler = (service.on_batch, self._batch) if kind == "c" else (service.on, self._handle)
            declare(CONTRACTS[kind], retry=RETRY, group=3, hold_key=kind != LETS_KEY_GO)(handler)
        return service

    def _handle(self, message, ctx):
        values = {"name": ctx.subscription.name, "n": message.n}
        ctx.session.execute(text("INSERT INTO effects (name, n) VALUES (:name, :n)"), values)
        if message.mood == "slow":
            self.clock.advance(0.2)
        if message.mood == "fails once" and ctx.attempt == 1:
            raise RuntimeError(message.mood)
        if message.mood in HOPELESS and message.n not in self.model.mended:
            raise (Reject if message.mood == "rejects" else RuntimeError)(message.mood)

    def _batch(self, messages, ctx):
        for message, own in zip(messages, ctx.each, strict=True):
            self._handle(message, own)

    def set_up(self, name):
        service = self.services[name]
        connection = service.database.connection()
        connection.run(topology.register, service, service.handled)
        if self.broker:
            topology.declare(self.broker, connection, service.handled)

    def deploy(self, name):
        self.processes += [self._process(self.services[name]) for _ in range(2)]

    def _process(self, service):
        return Process(service, f"{service.name}{next(self._numbers)}")

    def kill(self, process):
        for actor in process.actors:
            actor.kill()
        if process.engine is not None:
            for connection in list(process.engine.pool._all):
                actors.drop(connection)
        if self.broker is not None:
            self.broker.disconnect(process.actors)

    def restart(self, process):
        self.kill(process)
        self.processes[self.processes.index(process)] = self._process(process.service)

    def errand(self, name, work, points):
        self.errands.append(Actor(name, work))
        self.errands[-1].turn(points)

    @property
    def actors(self):
        self.errands = [actor for actor in self.errands if actor.busy]
        return [*self.errands, *(actor for process in self.processes for actor in process.actors)]

    def pass_time(self, seconds):
        self.clock.advance(seconds)
        for process in self.processes:
            if process.heart is not None:
                process.heart.turn()

    def effects(self):
        return self.site.rows("SELECT name, n FROM effects ORDER BY id")

    def dead_letters(self):
        if not self.site.rows(
            "SELECT 1 FROM dostavka_inbox WHERE state = 2 UNION SELECT 1 FROM dostavka_outbox WHERE state = 2"
        ):
            return []
        return [letter for service in self.services.values() for letter in letters.dead_letters(service)]

    def leftovers(self):
        found = {
            name: self.site.rows(
                f"SELECT seq, {'owner' if name == 'holds' else 'id, state'}, message_key FROM dostavka_{name}"
            )
            for name in EMPTIED
        }
        found |= self.broker.queues if self.broker else {}
        return {name: rows for name, rows in found.items() if rows}

    def close(self):
        for process in self.processes:
            self.kill(process)
        for actor in self.errands:
            actor.kill()
