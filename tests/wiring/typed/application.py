"""Read by type checkers, and never run. Each line that ends in `# wrong` must be reported, and no other."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from typing import assert_type

from django.db import connection, connections
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from dostavka import Context, Event, Publication, Raw, Retry, Router, Service
from dostavka.operations import DeadLetterDetail


class Placed(Event, type="order.placed"):
    total: int


class Paid(Event, type="order.paid"):
    amount: int


class Packed(Event, type="order.packed"):
    parcel: int


service = Service("shop", database=sessionmaker(create_engine("sqlite://")))
Service("shop", database=async_sessionmaker(create_async_engine("sqlite+aiosqlite://")))
Service("shop", database=create_engine("sqlite://"))
Service("shop", database=create_async_engine("sqlite+aiosqlite://"))
Service("shop", database="sqlite://")
Service("shop", database=connection)
Service("shop", database=connections["default"])
Service("shop", database=42)  # wrong
router = Router()


@router.on(Placed, retry=Retry(attempts=3))
def typed(event: Placed, ctx: Context[Session]) -> None:
    assert_type(ctx.session, Session)
    assert_type(ctx.each[0].headers["tenant"], str)
    assert_type(ctx.cancel("id"), bool)
    ctx.publish(Paid(amount=event.total), headers={"tenant": "acme"})
    service.publish(ctx.session, Paid(amount=1), headers={"tenant": "acme"})
    ctx.session.exceute(text("SELECT 1"))  # wrong
    print(ctx.transaction)  # wrong


@service.on(Placed)
def bare(event: Placed, ctx: Context) -> None:
    ctx.session.anything()
    ctx.cancel("id")
    service.publish(ctx.session, Paid(amount=1))


@service.on(Placed)
async def bare_and_async(event: Placed, ctx: Context) -> None:
    await ctx.session.anything()
    await ctx.cancel("id")
    await service.publish(ctx.session, Paid(amount=1))


@service.on(Placed)
async def awaiting(event: Placed, ctx: Context[AsyncSession]) -> None:
    await ctx.session.execute(text("SELECT 1"))
    await ctx.publish(Paid(amount=1))
    ctx.publish(Paid(amount=1))
    assert_type(await ctx.cancel("id"), bool)
    ctx.session.execute(text("SELECT 1"))  # wrong
    ctx.cancel("id")  # wrong
    service.publish(ctx.session, Paid(amount=1))  # wrong


@service.on(Placed, Paid)
def of_a_union(event: Placed | Paid, ctx: Context) -> None: ...


@service.on(Placed, Paid, Packed)
def of_the_base(event: Event, ctx: Context, channel: str = "mail") -> None: ...


@service.on(Placed)
@service.on(Paid, subscription="audit")
def declared_twice(event: Placed | Paid, ctx: Context[Session]) -> None: ...


@service.on_batch(Placed)
def of_a_list(events: list[Placed], ctx: Context[Session]) -> None: ...


@service.on_batch(Placed, Paid)
def of_a_sequence(events: Sequence[Event], ctx: Context) -> None: ...


@service.on_any("order.*")
def of_any(message: Raw, ctx: Context) -> None: ...


def call_directly(ctx: Context) -> None:
    of_the_base(event=Placed(total=1), ctx=ctx, channel="sms")


@service.on(Placed)  # wrong
def of_another_contract(event: Paid, ctx: Context) -> None: ...


@router.on(Placed, Paid)  # wrong
def of_only_one(event: Placed, ctx: Context) -> None: ...


@service.on_batch(Placed)  # wrong
def with_one_argument(events: list[Placed]) -> None: ...


@service.on_batch(Placed)  # wrong
def of_no_list(event: Placed, ctx: Context) -> None: ...


@service.on_batch(Placed)  # wrong
def of_another_list(events: list[Paid], ctx: Context) -> None: ...


@service.use
@contextmanager
def middleware(ctx: Context[Session]) -> Iterator[None]:
    yield


@router.use
@asynccontextmanager
async def async_middleware(ctx: Context) -> AsyncIterator[None]:
    yield


@service.use  # wrong
def with_no_decorator(ctx: Context) -> Iterator[None]:
    yield


@service.on_publish
def sign(publication: Publication) -> None:
    publication.headers["user"] = "ada"


@service.on_dead_letter
def alert(letter: DeadLetterDetail) -> None: ...


async def look_up(key: str) -> int:
    return len(key)


@service.on(Packed)
def with_steps(event: Packed, ctx: Context[Session]) -> None:
    assert_type(ctx.step("count", lambda key: len(key)), int)
    ctx.step("count", lambda: 1)  # wrong


@service.on(Packed)
async def with_awaited_steps(event: Packed, ctx: Context[AsyncSession]) -> None:
    assert_type(await ctx.step("count", look_up), int)
    ctx.step("count", look_up)  # wrong


@service.on(Packed)
async def with_steps_and_a_bare_context(event: Packed, ctx: Context) -> None:
    await ctx.step("count", look_up)
    await ctx.step("length", lambda key: len(key))


@router.schedule("0 3 * * *", tz="Europe/Berlin")
def nightly(at: datetime) -> Paid:
    return Paid(amount=at.day)


@router.schedule("0 3 * * *")  # wrong
def with_no_message(at: datetime) -> None: ...
