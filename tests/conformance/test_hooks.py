"""Start-up, shutdown and dead-letter hooks, on every stack and transport."""

import asyncio
import contextlib

from dostavka import Reject, operations
from dostavka.runtime import announcer
from tests.stacks import Async
from tests.waiting import until
from tests.world import Step


def test_resources_outlast_handlers_and_every_dead_letter_is_announced_once(world, monkeypatch):
    monkeypatch.setattr(announcer, "PERIOD", 0.02)
    monkeypatch.setattr(announcer, "_REST_FACTOR", 1)
    catalog, seen, letters, loops = world.service("catalog"), [], [], set()

    @contextlib.contextmanager
    def resource():
        seen.append("opened")
        yield
        seen.append("closed")

    def note(letter):
        letters.append((letter.subscription or "outbox", letter.reason, letter.headers.get("tenant")))

    if isinstance(world.stack, Async):

        @catalog.on_startup
        @contextlib.asynccontextmanager
        async def open_resource():
            loops.add(asyncio.get_running_loop())
            async with asyncio.TaskGroup():
                with resource():
                    yield

        @catalog.on_dead_letter
        async def note_later(letter):
            loops.add(asyncio.get_running_loop())
            note(letter)
    else:
        catalog.on_startup(resource)
        catalog.on_dead_letter(note)
    catalog.on_shutdown(lambda: seen.append("stopping"))

    @world.on(catalog, Step)
    def reject(step, ctx, work):
        with contextlib.suppress(RuntimeError):
            loops.add(asyncio.get_running_loop())
        seen.append("handled")
        raise Reject

    runtime = world.start(catalog)
    with world.transaction(catalog) as work:
        work.publish(Step(key="a", n=0), headers={"tenant": "acme"})
    until(lambda: letters)
    operations.replay(catalog, operations.dead_letters(catalog))
    until(lambda: len(letters) == 2)
    world.query(
        catalog,
        "INSERT INTO dostavka_outbox (service, id, type, body) VALUES (:name, 'by hand', '', :body)",
        name=catalog.full_name,
        body=b"{}",
    )
    until(lambda: len(letters) >= 3)
    runtime.stop()

    assert letters == [("catalog", "rejected", "acme")] * 2 + [("outbox", "refused", None)]
    assert seen == ["opened", "handled", "handled", "stopping", "closed"]
    assert len(loops) == isinstance(world.stack, Async)
