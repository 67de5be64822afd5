"""Middleware and headers, on every stack and transport."""

import contextlib
import threading
from contextvars import ContextVar

from dostavka import Command, Refusal, Reject, Retry, Router, operations
from tests.stacks import Async
from tests.waiting import until
from tests.world import QUICKLY, Other, Rollback, Step, record

tenant = ContextVar("tenant", default="nobody")


class Reserve(Command, type="test.reserve", owner="catalog", key="key"):
    key: str
    n: int


def use(world, target, generator):
    """Declare a middleware of the stack's own kind."""
    plain = contextlib.contextmanager(generator)

    @contextlib.asynccontextmanager
    async def awaited(ctx):
        with plain(ctx):
            yield

    target.use(awaited if isinstance(world.stack, Async) else plain)


def as_tenant(ctx):
    token = tenant.set(ctx.headers["tenant"])
    try:
        yield
    finally:
        tenant.reset(token)  # raises unless this is the context in which it was set


def test_middleware_surrounds_the_transaction_and_its_hooks_and_sees_each_error(world):
    catalog, router, seen = world.service("catalog"), Router(), []

    def committed():
        return len(world.effects(catalog).get("a", []))

    @catalog.use
    @contextlib.contextmanager
    def outer(ctx):
        seen.append(f"enter {ctx.message.note}")
        thread = threading.current_thread()
        try:
            yield
        except Exception as error:  # and swallows it
            seen.append(type(error).__name__)
        finally:
            seen.append(f"exit with {committed()} committed")
            assert thread is threading.current_thread()

    def inner(ctx):
        tenant.set("acme")
        try:
            yield
        except LookupError as error:
            raise Reject("unknown") from error

    def hook(note):
        seen.append(f"hook of {tenant.get()}")
        if note == "hook fails":
            raise OSError

    use(world, router, inner)
    catalog.include(router)

    @world.on(router, Step, retry=QUICKLY, hold_key=False)
    def handle(step, ctx, work):
        record(step, ctx, work)
        ctx.on_commit(lambda: hook(step.note))
        if step.note == "fails once" and ctx.attempt == 1:
            raise Rollback
        if step.note == "is rejected":
            raise KeyError

    world.start(catalog)
    notes = ["works", "fails once", "is rejected", "hook fails"]
    world.publish(catalog, *[Step(key="a", n=n, note=note) for n, note in enumerate(notes)])

    expected = [
        *("enter works", "hook of acme", "exit with 1 committed"),
        *("enter fails once", "Rollback", "exit with 1 committed"),
        *("enter fails once", "hook of acme", "exit with 2 committed"),
        *("enter is rejected", "Reject", "exit with 2 committed"),
        *("enter hook fails", "hook of acme", "OSError", "exit with 3 committed"),
    ]
    until(lambda: seen == expected, message=lambda: str(seen))
    assert world.effects(catalog) == {"a": [0, 1, 3]}
    assert [letter.reason for letter in operations.dead_letters(catalog)] == ["rejected"]


def test_a_tenant_follows_a_chain_through_delays_retries_replays_batches_and_refusals(world):
    shop, catalog = (world.service(name, propagate_headers=["tenant"]) for name in ("shop", "catalog"))
    tenants, is_mended, headers_seen, batches = ["acme", "glöbex"], threading.Event(), [], []
    for service in (shop, catalog):
        use(world, service, as_tenant)

    @catalog.on_publish
    def sign(publication):
        publication.headers["signed"] = tenant.get()

    @world.on(shop, Step, retry=Retry(attempts=2, delay=0.01))
    def order(step, ctx, work):
        headers_seen.append(dict(ctx.headers))
        if not is_mended.is_set():
            raise Rollback
        ctx.send(Reserve(key=step.key, n=0), delay=0.01)
        work.call("send", Reserve(key=step.key, n=1))

    @world.on(catalog, Reserve)
    def reserve(command, ctx, work):
        assert dict(ctx.headers) == {"tenant": command.key}
        if command.n:
            ctx.refuse("sold out")
        ctx.reply(Other(key=command.key, n=0))

    @world.on(shop, Other, Refusal, batch=True, subscription="answers")
    def hear(answers, ctx, work):
        batches.append((tenant.get(), {one.headers["signed"] for one in ctx.each}))
        for answer in answers:
            record(Step(key=f"{tenant.get()} {type(answer).__name__}", n=0), ctx, work)

    world.start(shop, catalog)
    sent = [{"tenant": name, "note": "line\nbreak\0", "empty": ""} for name in tenants]
    with world.transaction(shop) as work:
        for headers in sent:
            work.publish(Step(key=headers["tenant"], n=0), headers=headers, delay=0.01)
    world.wait_dead(shop, 2)
    is_mended.set()
    operations.replay(shop, operations.dead_letters(shop))

    world.expect(
        shop, {f"{name} {kind}": [0] for name in tenants for kind in ("Other", "Refusal")}, "answers"
    )
    assert sorted(headers_seen, key=lambda one: one["tenant"]) == [sent[0]] * 3 + [sent[1]] * 3
    assert all(signed == {name} for name, signed in batches)
