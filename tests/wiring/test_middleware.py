"""What middleware may do, beyond what the conformance suite shows on every stack."""

import asyncio
import contextlib
from contextlib import asynccontextmanager, contextmanager

import pytest

from dostavka import Command, Refusal, Retry, Router, Service
from dostavka.errors import ConfigurationError, TransactionError
from dostavka.testing import Harness
from tests.stacks import Work
from tests.waiting import until
from tests.wiring.support import on
from tests.with_django.stack import DjangoWork
from tests.world import Other, Rollback, Step, record

ONCE = Retry(attempts=1)
DJANGO = "django_postgresql", "django_mysql", "django_sqlite"


class Admit(Command, type="test.admit", owner="catalog"):
    n: int


def noting(seen, name):
    @contextmanager
    def middleware(ctx):
        seen.append(f"<{name}>")
        try:
            yield
        finally:
            seen.append(f"</{name}>")

    return middleware


def deliver(service, *messages, **options):
    """Handle each message in turn, and return the failures."""
    with Harness(service) as harness:
        for message in messages:
            harness.deliver(message, **options)
            harness.drain(raising=False)
        return harness.failures


def test_a_services_middleware_is_outside_a_routers_which_covers_only_its_own_handlers():
    service, outer, inner, seen = Service("catalog", database="sqlite://"), Router(), Router(), []
    inner.on(Step)(lambda step, ctx: seen.append("first"))
    inner.on(Step)(lambda step, ctx: seen.append("second"))
    outer.on(Other)(lambda other, ctx: seen.append("other"))
    outer.include(inner)
    service.include(outer)
    inner.use(noting(seen, "inner"))
    outer.use(noting(seen, "outer"))
    service.use(noting(seen, "a"))
    service.use(noting(seen, "b"))

    assert deliver(service, Step(key="a", n=0), Other(key="a", n=0)) == []

    assert " ".join(seen) == (
        "<a> <b> <outer> <inner> first second </inner> </outer> </b> </a> <a> <b> <outer> other </outer> </b> </a>"
    )


def test_handlers_that_share_a_transaction_must_have_the_same_middleware():
    service, shared, routers = Service("catalog", database="sqlite://"), noting([], ""), [Router(), Router()]
    for router in routers:
        router.on(Step)(lambda step, ctx: None)
        router.use(shared)
        service.include(router)

    with pytest.raises(ConfigurationError, match="different middleware"):
        routers[0].use(noting([], "admin"))


def generator(ctx):
    yield


async def coroutine(ctx):
    pass


@asynccontextmanager
async def async_manager(ctx):
    yield


@pytest.mark.parametrize(
    ("middleware", "names"),
    [
        (generator, "@contextlib.contextmanager"),
        (coroutine, "@asynccontextmanager"),
        (async_manager, "AsyncEngine"),
        (lambda ctx, call_next: None, "one argument"),
        (contextlib.nullcontext(), "function"),
    ],
)
def test_a_middleware_that_could_not_run_is_refused(middleware, names):
    with pytest.raises(ConfigurationError, match=names):
        Service("catalog", database="sqlite://").use(middleware)


def test_a_middleware_that_returns_no_context_manager_fails_the_attempt():
    service, seen = Service("catalog", database="sqlite://"), []
    service.use(lambda ctx: None)
    service.on(Step)(lambda step, ctx: seen.append(step))

    [failure] = deliver(service, Step(key="a", n=0))

    assert "must return a context manager" in str(failure.error)
    assert seen == []


@on("sqlite", "aiosqlite", "django_sqlite")
def test_what_a_middleware_writes_on_entering_shares_the_handlers_fate(world):
    catalog = world.service("catalog")

    @catalog.use
    @contextmanager
    def audit(ctx):
        work = DjangoWork(catalog) if world.stack.name in DJANGO else Work(catalog, ctx.session)
        record(Step(key="audit", n=ctx.message.n), ctx, work)
        if ctx.message.n == 1:
            raise Rollback
        yield
        if ctx.message.n == 3:
            raise OSError  # after the commit

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        if step.n == 2:
            raise Rollback

    failures = deliver(catalog, *[Step(key=f"k{n}", n=n) for n in range(4)])

    assert [failure.key for failure in failures] == ["k1", "k2"]
    assert world.effects(catalog) == {"audit": [0, 3], "k0": [0], "k3": [3]}


@on("sqlite", *DJANGO)
def test_a_middleware_can_record_each_outcome_in_a_transaction_of_its_own(world):
    """On SQLite it would wait for ever for a handler that had not yet rolled back."""
    catalog = world.service("catalog", concurrency=1)

    @catalog.use
    @contextmanager
    def note_outcome(ctx):
        outcome = "failed"
        try:
            yield
            outcome = "handled"
        finally:
            with world.transaction(catalog) as work:
                record(Step(key=outcome, n=ctx.message.n), ctx, work)

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        if step.n % 2:
            raise Rollback

    world.start(catalog, only="relay")
    world.publish(catalog, *[Step(key=f"k{n}", n=n) for n in range(6)])
    until(lambda: world.count(catalog, "inbox") == 6)
    world.start(catalog, only="handlers")

    world.expect(catalog, {"handled": [0, 2, 4], "failed": [1, 3, 5], "k0": [0], "k2": [2], "k4": [4]})


@on("sqlite", "aiosqlite", "django_sqlite")
@pytest.mark.parametrize("fails", [False, True])
def test_the_context_takes_nothing_more_once_its_transaction_has_ended(world, fails):
    catalog, refused = world.service("catalog"), []

    @catalog.use
    @contextmanager
    def too_late(ctx):
        with contextlib.suppress(Rollback):
            yield
        for call in (lambda: ctx.publish(Other(key="a", n=0)), lambda: ctx.on_commit(print)):
            try:
                call()
            except TransactionError as error:
                refused.append(str(error))

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        if fails:
            raise Rollback

    assert len(deliver(catalog, Step(key="a", n=0))) == fails
    assert len(refused) == 2 and all("has ended" in error for error in refused)


@on("django_sqlite")
def test_middleware_runs_within_a_django_test_case(world):
    from django.db import connections, transaction

    catalog, seen = world.service("catalog"), []
    catalog.use(noting(seen, "a"))

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        assert step.n

    catalog.setup()
    connection = connections[catalog.database.alias]
    with transaction.atomic(connection.alias), connection.cursor() as cursor:
        connection.atomic_blocks[-1]._from_testcase = True
        assert len(deliver(catalog, Step(key="a", n=0), Step(key="b", n=1))) == 1
        assert cursor.execute("SELECT n FROM effects").fetchall() == [(1,)]
    assert seen == ["<a>", "</a>"] * 2


def test_a_refusal_is_no_error_and_no_success_and_a_middleware_may_refuse():
    catalog, seen = Service("catalog", database="sqlite://"), []

    @catalog.use
    @contextmanager
    def watch(ctx):
        try:
            yield
            seen.append("success")
        except Exception:
            seen.append("error")
        finally:
            seen.append("exit")

    @catalog.use
    @contextmanager
    def translate(ctx):
        try:
            yield
        except PermissionError:
            ctx.refuse("forbidden")

    @catalog.on(Admit)
    def admit(command, ctx):
        if command.n:
            raise PermissionError
        ctx.refuse("full")

    with Harness(catalog) as harness:
        for n in range(2):
            harness.deliver(Admit(n=n))
        harness.drain()
        assert [refusal.reason for refusal in harness.published(Refusal)] == ["full", "forbidden"]
    assert seen == ["exit", "exit"]


@on("aiosqlite")
@pytest.mark.parametrize("is_live", [True, False], ids=["live", "harness"])
def test_async_middleware_shares_its_handlers_task(world, is_live):
    catalog, seen = world.service("catalog"), []

    @catalog.use
    @asynccontextmanager
    async def deadline(ctx):
        await ctx.session.connection()
        try:
            async with asyncio.timeout(0.01):
                yield
        except TimeoutError:
            seen.append("timed out")
            raise

    @catalog.on(Step, retry=ONCE)
    async def hang(step, ctx):
        await asyncio.sleep(20)

    if is_live:
        world.start(catalog)
        world.publish(catalog, Step(key="a", n=0))
        world.wait_dead(catalog)
    else:
        assert [type(failure.error) for failure in deliver(catalog, Step(key="a", n=0))] == [TimeoutError]
    assert seen == ["timed out"]


def test_middleware_sees_the_errors_of_all_commit_hooks():
    catalog, seen = Service("catalog", database="sqlite://"), []

    @catalog.use
    @contextmanager
    def watch(ctx):
        try:
            yield
        except ExceptionGroup as group:
            seen.extend(map(type, group.exceptions))

    @catalog.on(Step)
    def handle(step, ctx):
        ctx.on_commit(lambda: 1 / 0)
        ctx.on_commit(lambda: {}["missing"])

    assert deliver(catalog, Step(key="a", n=0)) == []
    assert seen == [ZeroDivisionError, KeyError]


@on("postgresql", "asyncpg", "django_postgresql")
def test_middleware_sees_a_commit_fail_while_a_backlog_drains(world):
    """With no middleware, such a commit's answer is read only after the thread's next message."""
    catalog, outcomes = world.service("catalog"), {}
    world.query(catalog, "ALTER TABLE effects ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    world.query(catalog, "INSERT INTO effects (n) VALUES (5), (15), (25)")

    @catalog.use
    @contextmanager
    def note_outcome(ctx):
        try:
            yield
        except Exception as error:
            outcomes[ctx.message.n] = "unique" in str(error) and "refused"
        else:
            outcomes[ctx.message.n] = "committed"

    world.on(catalog, Step, retry=ONCE)(record)
    world.start(catalog, only="relay")
    world.publish(catalog, *[Step(key=f"k{n}", n=n) for n in range(30)])
    until(lambda: world.count(catalog, "inbox") == 30)
    world.start(catalog, only="handlers")

    world.wait_dead(catalog, 3)
    until(lambda: len(outcomes) == 30)
    assert outcomes == {n: "refused" if n % 10 == 5 else "committed" for n in range(30)}
