"""A handler runs once for a message: not twice because it was imported twice, and not never."""

import functools
import runpy

import pytest

from dostavka import Service, operations
from dostavka.errors import ConfigurationError
from tests.isolation.support import ONCE, dead, expect, named, on_stacks, start_with
from tests.waiting import until
from tests.world import Step, record

HANDLERS = """
@service.on(Step)
def charge(event, ctx):
    pass
"""


@pytest.mark.parametrize("second_name", ["handlers", "__main__"])
@pytest.mark.parametrize("second_folder", ["shop", "linked"])
def test_a_handlers_file_that_is_imported_under_two_names_is_refused(tmp_path, second_name, second_folder):
    (tmp_path / "shop").mkdir()
    (tmp_path / "linked").symlink_to(tmp_path / "shop")
    (tmp_path / "shop/handlers.py").write_text(HANDLERS)
    names = {"service": Service("shop", database=f"sqlite:///{tmp_path}/shop.db"), "Step": Step}
    runpy.run_path(str(tmp_path / "shop/handlers.py"), names, "shop.handlers")

    with pytest.raises(ConfigurationError, match="charge"):
        runpy.run_path(str(tmp_path / second_folder / "handlers.py"), names, second_name)


def test_one_function_that_is_declared_twice_for_a_contract_is_refused(tmp_path):
    service = Service("shop", database=f"sqlite:///{tmp_path}/shop.db")

    @service.on(Step)
    def charge(event, ctx):
        pass

    with pytest.raises(ConfigurationError, match="charge"):
        service.on(Step)(charge)


@on_stacks(named("sqlite"), always=["sqlite"])
def test_handlers_that_one_factory_makes_are_different_handlers(world):
    catalog = world.service("catalog")

    def declare(channel):
        @world.on(catalog, Step)
        def notify(step, ctx, work):
            record(Step(key=channel, n=step.n), ctx, work)

    declare("mail")
    declare("sms")
    start_with(world, catalog, [Step(key="a", n=0)])

    expect(world, catalog, {"mail": [0], "sms": [0]})


def plain_decorator(function):
    @functools.wraps(function)
    def wrapper(event, ctx):
        return function(event, ctx)

    return wrapper


def decorator_that_forgets_to_await(function):
    async def wrapper(event, ctx):
        return function(event, ctx)

    return wrapper


def hidden_coroutine(ran):
    async def handle(event, ctx):
        ran.append(event)

    return lambda event, ctx: handle(event, ctx)


def coroutine_that_is_returned(ran):
    @decorator_that_forgets_to_await
    async def handle(event, ctx):
        ran.append(event)

    return handle


def hidden_generator(ran):
    @plain_decorator
    def handle(event, ctx):
        ran.append(event)
        yield

    return handle


def hidden_async_generator(ran):
    @plain_decorator
    async def handle(event, ctx):
        ran.append(event)
        yield

    return handle


def object_that_yields(ran):
    class Handler:
        def __call__(self, event, ctx):
            ran.append(event)
            yield

    return Handler()


@on_stacks(named("sqlite", "aiosqlite", "django_sqlite"), always=["sqlite", "aiosqlite"])
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "make",
    [
        hidden_coroutine,
        coroutine_that_is_returned,
        hidden_generator,
        hidden_async_generator,
        object_that_yields,
    ],
)
def test_a_handler_whose_body_never_ran_is_not_counted_as_done(world, make):
    """Three outcomes are right: it is refused when it is declared, its body is run, or its attempt fails."""
    catalog, ran = world.service("catalog"), []
    try:
        catalog.on(Step, retry=ONCE)(make(ran))
    except ConfigurationError:
        return
    world.start(catalog)

    [message_id] = world.publish(catalog, Step(key="a", n=0))

    until(lambda: dead(catalog) or operations.has_handled(catalog, message_id))
    assert operations.has_handled(catalog, message_id) == bool(ran)
