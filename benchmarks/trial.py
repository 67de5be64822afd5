"""One stack on fresh databases and a fresh queue, and the ways to measure it."""

import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from sqlalchemy import Connection, make_url, text

from tests.servers import MariaDB, Postgres, RabbitMQ, create_database, drop_database, forget_namespace
from tests.servers.databases import admin
from tests.waiting import until

from . import connections, tally, writer
from .catalog import Stack
from .job import Job
from .processes import Child, RunFailed, cpu_seconds, profiled, stolen_seconds

SETTLE = 0.7  # Seconds for a loaded process to connect and subscribe.
SETTLE_SEVERAL = 3  # For several to do so on few cores, and to hear of each other.
STALL = 30
WARM_UP = 50  # Events left out of the latency figures.


class DurableMariaDB(MariaDB):
    """Each commit waits for the disk, as in production."""

    def command(self):
        return [*super().command(), "--innodb-flush-log-at-trx-commit=1", "--skip-debug-no-sync"]


@dataclass
class Bench:
    postgres: Postgres
    rabbitmq: RabbitMQ
    profile: bool


class Trial(ExitStack):
    """Every measurement returns a dict whose `value` is the scenario's figure."""

    def __init__(self, bench: Bench, name: str, stack: Stack, keys: int = 1000, **options):
        super().__init__()
        self.bench, self.name, self.stack = bench, name, stack
        self.python = stack.python()
        self.is_postgres = stack.database == "postgresql"
        self.server = self.enter_context(DurableMariaDB()) if stack.database == "mysql" else bench.postgres
        namespace = f"bench{uuid.uuid4().hex[:8]}"
        broker = bench.rabbitmq.url if stack.broker else None
        producer = self._database()
        consumer = self._database() if broker else producer
        if broker:
            self.callback(forget_namespace, broker, namespace)
        module = f"benchmarks.stacks.{stack.module}"
        self.job = Job(module, producer, consumer, broker, namespace, keys, stack.options | options)
        self.producer = self.enter_context(admin(producer))
        self.consumer = self.enter_context(admin(consumer))
        self.consumer.execute(text(tally.MYSQL_SCHEMA if stack.database == "mysql" else tally.SCHEMA))
        if self.is_postgres:
            self.producer.execute(text(writer.SCHEMA))
            for statement in tally.insertable_view():
                self.consumer.execute(text(statement))
        if stack.publishes:
            self.producer.execute(text(tally.SCHEMA))

    def drain(self, events: int, processes: int = 1) -> dict:
        """Events per second, from the relay's start to the last effect's commit."""
        self._add_events(events)
        if not self.stack.relay:
            return self._drain_job_queue()
        with self._children("relay", *["consumer"] * processes, meanwhile=self._load) as children:
            relay, *consumers = children
            logged_before = len(self.bench.postgres.log)
            for consumer in consumers:
                consumer.go()
            time.sleep(SETTLE if processes == 1 else SETTLE_SEVERAL)
            with self._metered(*children) as usage:
                began = time.perf_counter()
                relay.go()
                memory = self._watch(self.consumer, *children)
                seconds = time.perf_counter() - began
            if (
                self.stack.broker and self.is_postgres
            ):  # With no broker, the relay connects to the consumers' database too.
                log = self.bench.postgres.log[logged_before:]
                usage["connections"] = connections.peak(log, make_url(self.job.consumer_url).database)
        return {"value": events / seconds, "events": events, "memory": memory} | usage | self._check()

    def _drain_job_queue(self) -> dict:
        """Its worker cannot be connected beforehand without starting on the jobs, so its start is left out."""
        self._load()
        with self._children("consumer") as (consumer,):
            consumer.go()
            done = until(lambda: tally.progress(self.consumer), STALL, lambda: consumer.failure("wrote:"))
            with self._metered(consumer) as usage:
                began = time.perf_counter()
                self._watch(self.consumer, consumer)
                seconds = time.perf_counter() - began
        events = self.job.stop - done
        return {"value": events / seconds, "events": events} | usage | self._check()

    def hold_snapshots(self) -> None:
        """Leave a transaction open in each database, as a long report does. No dead row can be removed then."""
        for url in self.job.producer_url, self.job.consumer_url:
            connection = self.enter_context(admin(url))
            connection.execute(text("BEGIN ISOLATION LEVEL REPEATABLE READ"))
            connection.execute(text("SELECT txid_current()"))

    def renew_tally(self) -> None:
        """Copy the handler's table without its dead rows, so that only the stack's own are left in the way."""
        self.consumer.execute(text("CREATE TEMPORARY TABLE kept AS SELECT * FROM tally"))
        self.consumer.execute(text("TRUNCATE tally"))
        self.consumer.execute(text("INSERT INTO tally SELECT * FROM kept"))

    def latency(self, events: int) -> dict:
        """Milliseconds between two commits, by PostgreSQL's own record of them. Needs a key per event."""
        self._load()
        self.job = replace(self.job, stop=events + WARM_UP, keys=events + WARM_UP)
        with self._children("relay", "consumer", "paced") as (relay, consumer, paced):
            relay.go()
            consumer.go()
            time.sleep(SETTLE)
            with self._metered(relay, consumer, paced) as usage:
                paced.go()
                self._watch(self.consumer, relay, consumer, paced)
        checked = self._check()
        query = "SELECT key, pg_xact_commit_timestamp(xmin) FROM {}"
        sent = self.producer.execute(text(query.format("orders ORDER BY id"))).all()[WARM_UP:]
        handled = dict(self.consumer.execute(text(query.format("tally"))).all())
        delays = [(handled[key] - moment).total_seconds() * 1000 for key, moment in sent]
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        return {"value": cuts[49], "p99": cuts[98], "events": self.job.stop} | usage | checked

    def write(self, writers: int, commit_delays: Iterable[int], seconds: float) -> list[dict]:
        """Business transactions per second under each delay, with nothing draining the outbox."""
        self._load()

        def sample():
            moment = time.perf_counter()  # The count's snapshot is taken as it begins.
            return self.producer.scalar(text("SELECT count(*) FROM orders")), moment

        outcomes = []
        with self._children(*["flat-out"] * writers) as children:
            for child in children:
                child.go()
            for delay in commit_delays:
                self.producer.execute(text(f"ALTER SYSTEM SET commit_delay = {delay}"))
                self.producer.execute(text("SELECT pg_reload_conf()"))
                time.sleep(0.2)
                with self._metered(*children) as usage:
                    before, began = sample()
                    time.sleep(seconds)
                    after, ended = sample()
                outcomes.append(
                    {"value": (after - before) / (ended - began), "events": after - before} | usage
                )
        return outcomes

    def idle(self, seconds: float) -> dict:
        """Percent of a core that the busier process uses, once a few events have passed."""
        self._add_events(100)
        with self._children("relay", "consumer", meanwhile=self._load) as children:
            for child in reversed(children):
                child.go()
                time.sleep(SETTLE)
            self._watch(self.consumer, *children)
            time.sleep(2)
            with self._metered(*children) as usage:
                time.sleep(seconds)
        busier = max(usage["cpu"][child.role] for child in children)
        return {"value": 100 * busier / seconds, "seconds": seconds} | usage | self._check()

    def _database(self) -> str:
        if self.stack.database == "sqlite":
            return f"sqlite:///{self.enter_context(tempfile.TemporaryDirectory())}/bench.db"
        url = create_database(self.server.url)
        self.callback(drop_database, url)
        return url

    def _add_events(self, events: int) -> None:
        self.job = replace(self.job, start=self.job.stop, stop=self.job.stop + events)

    def _load(self) -> None:
        """Create the stack's tables and queue, and put the job's events in its outbox."""
        with Child(self.python, "load", self.job) as child:
            child.finish()
        if self.job.stop and self.is_postgres:
            # What PostgreSQL would have done while the backlog grew, and must not do on the clock.
            self.producer.execute(text("VACUUM ANALYZE"))
            self.producer.execute(text("CHECKPOINT"))

    @contextmanager
    def _children(self, *roles: str, meanwhile: Callable[[], None] | None = None):
        """Yield loaded processes that wait for `go`. `meanwhile` runs while they import their modules."""
        with ExitStack() as running:
            children = [running.enter_context(Child(self.python, role, self.job)) for role in roles]
            for child in children:
                running.callback(child.ask_to_stop)  # All are asked before the first is waited for.
            if meanwhile:
                meanwhile()
            for child in children:
                child.wait_until_loaded()
            yield children

    @contextmanager
    def _metered(self, *children: Child):
        """Yield a dict that afterwards holds the CPU seconds and peak megabytes of each role."""
        servers = [
            ("database", self.server.process.pid),
            ("rabbitmq", self.bench.rabbitmq.process.pid),
        ]
        roles = ["writers" if child.role in ("paced", "flat-out") else child.role for child in children]
        watched = [*zip(roles, (child.pid for child in children), strict=True), *servers]
        usage = {"cpu": dict.fromkeys(dict(watched), 0.0)}
        with ExitStack() as profiles:
            if self.bench.profile and self.stack.is_dostavka:
                for child in {child.role: child for child in children}.values():
                    profiles.enter_context(profiled(child, self.name))
            before = cpu_seconds([pid for _, pid in watched])
            stolen, started = stolen_seconds(), time.monotonic()
            yield usage
            usage["stolen"] = (stolen_seconds() - stolen) / (time.monotonic() - started)
            after = cpu_seconds([pid for _, pid in watched])
        for (role, _), began, ended in zip(watched, before, after, strict=True):
            usage["cpu"][role] += ended - began
        for child in children:
            child.require_running()
        usage["peak_mb"] = max(child.megabytes("VmHWM") for child in children)

    def _watch(self, database: Connection, *children: Child) -> list[dict]:
        """Wait for the last effect and return memory over time. Looks seldom until the end is near."""
        memory = []
        done = self.job.start
        began = looked = moved = time.perf_counter()
        pause = 0.02
        while done < self.job.stop:
            time.sleep(pause)
            for child in children:
                child.require_running()
            gained = tally.progress(database) - done
            now = time.perf_counter()
            done += gained
            if gained:
                moved = now
                left = (self.job.stop - done) * (now - began) / (done - self.job.start)
                pause = max(0.005, min(0.5, left / 4, (now - began) / 10))
            elif now - moved > STALL:
                logs = "\n".join(str(child.failure("wrote:")) for child in children)
                raise RunFailed(f"stalled at {done:,} of {self.job.stop:,} events\n{logs}")
            if now - looked >= 1:
                looked = now
                sizes = {child.role: child.megabytes() for child in children}
                memory.append({"second": round(now - began, 1), "done": done, "mb": sizes})
        return memory

    def _check(self) -> dict:
        disorder = self._require_exact(self.consumer, "effects")
        if self.stack.publishes:
            with self._children("auditor") as (auditor,):
                auditor.go()
                self._watch(self.producer, auditor)
            self._require_exact(self.producer, "events that the handler published")
        return {"disorder": disorder}

    def _require_exact(self, database: Connection, what: str) -> int:
        """Fail unless a tally shows each event once. Return how many an unordered stack had out of order."""
        found = tally.faults(database, self.job)
        if found["lost"] or found["repeated"] or (found["disorder"] and self.stack.ordered):
            counts = ", ".join(f"{name}: {count:,}" for name, count in found.items())
            raise RunFailed(f"{what} {counts}")
        return found["disorder"]
