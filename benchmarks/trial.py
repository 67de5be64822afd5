"""One stack on fresh databases and a fresh queue, and the ways to measure it."""

import statistics
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from sqlalchemy import make_url, text

from tests.servers import Postgres, RabbitMQ, create_database, drop_database, forget_namespace
from tests.servers.databases import admin

from . import tally, writer
from .catalog import Stack
from .job import Job
from .processes import Child, RunFailed, cpu_seconds, profiled, stolen_seconds

SETTLE = 0.7  # Seconds for a loaded process to connect and subscribe.
STALL = 30
WARM_UP = 50  # Events left out of the latency figures.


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
        self.consumer.execute(text(tally.SCHEMA))
        self.producer.execute(text(writer.SCHEMA))

    def drain(self, events: int) -> dict:
        """Events per second, from the relay's start to the last effect's commit."""
        self._load(events)
        with self._children("relay", "consumer") as (relay, consumer):
            consumer.go()
            time.sleep(SETTLE)
            with self._metered(relay, consumer) as usage:
                began = time.perf_counter()
                relay.go()
                memory = self._watch(relay, consumer)
                seconds = time.perf_counter() - began
        return {"value": events / seconds, "events": events, "memory": memory} | usage | self._check()

    def latency(self, events: int) -> dict:
        """Milliseconds between two commits, by PostgreSQL's own record of them. Needs a key per event."""
        self._load(0)
        self.job = replace(self.job, stop=events + WARM_UP, keys=events + WARM_UP)
        with self._children("relay", "consumer", "paced") as (relay, consumer, paced):
            relay.go()
            consumer.go()
            time.sleep(SETTLE)
            with self._metered(relay, consumer, paced) as usage:
                paced.go()
                self._watch(relay, consumer, paced)
        checked = self._check()
        query = "SELECT key, pg_xact_commit_timestamp(xmin) FROM {}"
        sent = self.producer.execute(text(query.format("orders ORDER BY id"))).all()[WARM_UP:]
        handled = dict(self.consumer.execute(text(query.format("tally"))).all())
        delays = [(handled[key] - moment).total_seconds() * 1000 for key, moment in sent]
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        return {"value": cuts[49], "p99": cuts[98], "events": self.job.stop} | usage | checked

    def write(self, writers: int, commit_delay: int, seconds: float) -> dict:
        """Business transactions per second, with nothing draining the outbox."""
        self._load(0)
        database = make_url(self.job.producer_url).database
        for setting in f"commit_delay = {commit_delay}", "commit_siblings = 0":
            self.producer.execute(text(f"ALTER DATABASE {database} SET {setting}"))

        def sample():
            moment = time.perf_counter()  # The count's snapshot is taken as it begins.
            return self.producer.scalar(text("SELECT count(*) FROM orders")), moment

        with self._children(*["flat-out"] * writers) as children:
            for child in children:
                child.go()
            time.sleep(0.2)
            with self._metered(*children) as usage:
                before, began = sample()
                time.sleep(seconds)
                after, ended = sample()
        return {"value": (after - before) / (ended - began), "events": after - before} | usage

    def idle(self, seconds: float) -> dict:
        """Percent of a core that the busier process uses, once a few events have passed."""
        self._load(100)
        with self._children("relay", "consumer") as children:
            for child in reversed(children):
                child.go()
                time.sleep(SETTLE)
            self._watch(*children)
            time.sleep(2)
            with self._metered(*children) as usage:
                time.sleep(seconds)
        busier = max(usage["cpu"][child.role] for child in children)
        return {"value": 100 * busier / seconds, "seconds": seconds} | usage | self._check()

    def _database(self) -> str:
        if self.stack.sqlite:
            return f"sqlite:///{self.enter_context(tempfile.TemporaryDirectory())}/bench.db"
        url = create_database(self.bench.postgres.url)
        self.callback(drop_database, url)
        return url

    def _load(self, events: int) -> None:
        self.job = replace(self.job, start=self.job.stop, stop=self.job.stop + events)
        with Child(self.python, "load", self.job) as child:
            child.finish()
        if events and not self.stack.sqlite:
            # What PostgreSQL would have done while the backlog grew, and must not do on the clock.
            self.producer.execute(text("VACUUM ANALYZE"))
            self.producer.execute(text("CHECKPOINT"))

    @contextmanager
    def _children(self, *roles: str):
        with ExitStack() as running:
            children = [running.enter_context(Child(self.python, role, self.job)) for role in roles]
            for child in children:
                child.wait_until_loaded()
            yield children

    @contextmanager
    def _metered(self, *children: Child):
        """Yield a dict that afterwards holds the CPU seconds and peak megabytes of each role."""
        servers = [
            ("postgres", self.bench.postgres.process.pid),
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

    def _watch(self, *children: Child) -> list[dict]:
        """Wait for the last effect and return memory over time. Looks seldom until the end is near."""
        memory = []
        done = self.job.start
        began = looked = moved = time.perf_counter()
        pause = 0.02
        while done < self.job.stop:
            time.sleep(pause)
            for child in children:
                child.require_running()
            gained = tally.progress(self.consumer) - done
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
        found = tally.faults(self.consumer, self.job)
        if found["lost"] or found["repeated"] or (found["disorder"] and self.stack.ordered):
            raise RunFailed(", ".join(f"{name}: {count:,}" for name, count in found.items()))
        return {"disorder": found["disorder"]}
