"""A recorded message shares the fate of its entity's changes, whatever the session goes through."""

import asyncio
import gc
import json
import pickle

import pytest
import sqlmodel
from sqlalchemy import ForeignKey, create_engine, delete, event, func, inspect, make_url, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, make_transient, mapped_column, relationship

from dostavka import Command, Event, RecordsEvents, Service
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge, TransactionError
from tests.stacks import Async, Blocking
from tests.world import QUICKLY, Other, Step, World


class Base(DeclarativeBase):
    pass


class Thing(RecordsEvents, Base):
    __tablename__ = "things"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None] = mapped_column(unique=True)
    parts: Mapped[list["Part"]] = relationship(cascade="all, delete-orphan")


class Part(RecordsEvents, Base):
    __tablename__ = "parts"
    id: Mapped[int] = mapped_column(primary_key=True)
    thing_id: Mapped[int] = mapped_column(ForeignKey("things.id"))


class Hero(RecordsEvents, sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)


def step(n, **fields):
    return Step(key="k", n=n, **fields)


def new(*numbers, kind=Thing, **values):
    entity = kind(**values)
    for n in numbers:
        entity.record(step(n))
    return entity


class Shop:
    """A service with one saved thing, number 100."""

    def __init__(self, world):
        self.world = world
        self.service = world.service("shop")
        self.service.setup()
        self.engine = self.service.database.engine
        Base.metadata.create_all(self.engine)
        Hero.__table__.create(self.engine)
        world.query(self.service, "INSERT INTO things (id, name) VALUES (100, 'taken')")

    def session(self, **options):
        return self.world.cleanup.enter_context(Session(self.engine, **options))

    def outbox(self, column):
        rows = self.world.query(self.service, f"SELECT {column} FROM dostavka_outbox ORDER BY seq")
        return [row[0] for row in rows]

    def numbers(self):
        return [json.loads(body)["data"]["n"] for body in self.outbox("body")]

    def detached(self, *numbers):
        with Session(self.engine) as session:
            thing = session.get(Thing, 100)
        for n in numbers:
            thing.record(step(n))
        return thing


@pytest.fixture(params=["postgresql", "sqlite"])
def shop(request, namespace, new_database):
    world = World(Blocking(request.param), None, namespace, new_database)
    with world.cleanup:
        yield Shop(world)


def test_saving_writes_once_in_recording_order_across_entities(shop):
    session, first, second = shop.session(), Thing(parts=[Part()]), Thing()
    order = [second, first, first.parts[0], session.get(Thing, 100), second]
    ids = [entity.record(step(n)) for n, entity in enumerate(order)]
    session.add_all([first, second])
    session.flush()
    session.flush()
    assert shop.numbers() == []
    session.commit()
    first.name = "changed later"
    session.commit()
    assert shop.numbers() == [0, 1, 2, 3, 4]
    assert shop.outbox("id") == ids


def test_the_row_is_written_before_its_message(shop):
    statements = []
    event.listen(shop.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    session = shop.session()
    session.add(new(1))
    session.commit()
    assert ["dostavka_outbox" in one for one in statements if one.startswith("INSERT")] == [False, True]


DISTURBANCES = {
    "nothing": lambda session, thing: None,
    "expire": lambda session, thing: session.expire(thing),
    "expire_all": lambda session, thing: session.expire_all(),
    "refresh": lambda session, thing: session.refresh(thing),
    "reload": lambda session, thing: session.scalars(
        select(Thing).execution_options(populate_existing=True)
    ).all(),
    "delete": lambda session, thing: session.delete(thing),
    "add again": lambda session, thing: (session.expunge(thing), session.add(thing)),
}


def test_nothing_short_of_a_rollback_loses_or_reorders_a_message(shop):
    expected = []
    for autoflush in (True, False):
        for name, disturb in DISTURBANCES.items():
            session = shop.session(autoflush=autoflush)
            for then in ("commit", "publish", "savepoint", "flush in a savepoint"):
                if not autoflush and name in ("refresh", "reload") and then == "publish":
                    continue  # the next test
                thing = Thing()
                session.add(thing)
                session.commit()
                expected.append(thing.record(step(1)))
                disturb(session, thing)
                del thing
                gc.collect(0)
                if then == "publish":
                    expected.append(shop.service.publish(session, step(2)))
                elif then == "savepoint":
                    session.begin_nested().rollback()
                elif then == "flush in a savepoint":
                    savepoint = session.begin_nested()
                    session.add(new(0))
                    session.flush()
                    gc.collect(0)
                    savepoint.rollback()
                session.commit()
                assert shop.outbox("id") == expected, (autoflush, name, then)


@pytest.mark.parametrize("disturbance", ["refresh", "reload"])
def test_publish_comes_after_a_message_whose_entity_was_loaded_again_with_no_flush(shop, disturbance):
    session = shop.session(autoflush=False)
    thing = session.get(Thing, 100)
    thing.record(step(1))
    DISTURBANCES[disturbance](session, thing)
    shop.service.publish(session, step(2))
    session.commit()
    assert shop.numbers() == [1, 2]


def test_an_entity_that_nothing_references_keeps_its_message(shop):
    session = shop.session()
    session.get(Thing, 100).record(step(1))
    session.expire_all()
    gc.collect()
    session.commit()
    assert shop.numbers() == [1]


def test_an_entity_can_record_after_its_deletion_is_flushed(shop):
    session = shop.session()
    thing = session.get(Thing, 100)
    session.delete(thing)
    session.flush()
    thing.record(step(1))
    session.commit()
    assert shop.numbers() == [1]


def test_a_rollback_takes_a_saved_entitys_messages_with_its_changes(shop):
    session = shop.session()
    thing = session.get(Thing, 100)
    thing.record(step(1))
    session.flush()
    thing.record(step(2))
    session.rollback()
    thing.record(step(3))  # outside any transaction
    session.rollback()
    thing.record(step(4))
    session.commit()
    session.close()
    session.add(thing)
    session.commit()
    assert shop.numbers() == [4]


def test_a_new_entity_added_again_after_a_rollback_has_its_messages_again(shop):
    session, thing = shop.session(), Thing()
    ids = [thing.record(step(1))]
    session.add(thing)
    session.flush()
    with session.begin_nested():
        ids.append(thing.record(step(2)))
    savepoint = session.begin_nested()
    thing.record(step(0))
    session.flush()
    savepoint.rollback()
    ids.append(thing.record(step(3)))
    session.rollback()
    session.commit()
    assert shop.numbers() == []
    other = shop.session()
    make_transient(thing)  # SQLAlchemy cannot insert attributes that the savepoint's rollback expired
    other.add(thing)
    other.commit()
    assert shop.outbox("id") == ids


def test_a_savepoint_takes_only_what_was_recorded_inside_it(shop):
    session = shop.session()
    thing = session.get(Thing, 100)
    thing.record(step(1))
    outer = session.begin_nested()
    with session.begin_nested():
        thing.record(step(0))
        session.add(fresh := new(3))
    thing.record(step(0))
    outer.rollback()
    session.flush()
    assert session.scalar(text("SELECT count(*) FROM dostavka_outbox")) == 1
    session.add(fresh)
    thing.record(step(4))
    session.commit()
    assert shop.numbers() == [1, 3, 4]


@pytest.mark.parametrize("recover", ["rollback", "close", "savepoint"])
def test_a_failed_flush_neither_loses_nor_repeats(shop, recover):
    session, early, clash = shop.session(), new(1, id=1), new(2, id=2, name="taken")
    session.add(early)
    session.flush()
    savepoint = session.begin_nested() if recover == "savepoint" else None
    session.get(Thing, 100).record(step(0))
    session.add(clash)
    with pytest.raises(IntegrityError):
        session.flush()
    savepoint.rollback() if savepoint else getattr(session, recover)()
    clash.name = "free"
    session.add_all([clash, early])
    session.commit()
    assert shop.numbers() == [1, 2]


def test_an_entity_whose_message_cannot_be_written_is_not_saved(shop):
    session = shop.session()
    shop.world.query(shop.service, "ALTER TABLE dostavka_outbox RENAME TO elsewhere")
    session.add(thing := new(1))
    with pytest.raises(Exception, match="dostavka setup"):
        session.flush()
    assert not session.is_active
    session.rollback()
    assert shop.world.query(shop.service, "SELECT id FROM things") == [(100,)]
    shop.world.query(shop.service, "ALTER TABLE elsewhere RENAME TO dostavka_outbox")
    session.add(thing)
    session.commit()
    assert shop.numbers() == [1]


@pytest.mark.parametrize("abandon", ["rollback", "close"])
def test_merge_carries_messages_until_one_commit_has_them(shop, abandon):
    session, thing = shop.session(), shop.detached(1)
    other = new(3, parts=[new(2, kind=Part)])
    for finish in (abandon, "commit", "commit"):
        session.merge(thing)
        session.merge(thing)
        session.merge(other)
        session.flush()
        getattr(session, finish)()
    assert shop.numbers() == [1, 2, 3]


def test_an_entity_that_leaves_the_session_takes_its_messages_along(shop):
    session = shop.session()
    thing = session.get(Thing, 100)
    thing.record(step(1))
    session.expunge(thing)
    session.commit()
    assert shop.numbers() == []
    session.add(pickle.loads(pickle.dumps(thing)))
    session.commit()
    assert shop.numbers() == [1]


def test_a_listener_can_record_the_generated_key(shop):
    def created(mapper, connection, thing):
        thing.record(step(thing.id))

    event.listen(Thing, "after_insert", created)
    shop.world.cleanup.callback(event.remove, Thing, "after_insert", created)
    session = shop.session()
    session.add(thing := Thing())
    session.commit()
    assert shop.numbers() == [thing.id]


@pytest.mark.parametrize("moment", ["before_flush", "after_flush", "after_flush_postexec", "before_commit"])
def test_a_session_listener_can_record_while_the_commit_runs(shop, moment):
    session = shop.session()
    thing = session.get(Thing, 100)
    event.listen(session, moment, lambda *_: thing.record(step(1)), once=True)
    session.delete(thing)
    session.commit()
    assert shop.numbers() == [1]


def test_a_merge_without_loading_carries_messages(shop):
    session = shop.session()
    session.merge(shop.detached(1), load=False)
    session.commit()
    assert shop.numbers() == [1]


@pytest.mark.parametrize("kind", [Thing, Hero])
@pytest.mark.parametrize("given", [list, iter], ids=["list", "generator"])
def test_bulk_save_objects_is_refused_if_it_would_drop_a_message(shop, kind, given):
    session, count = shop.session(), select(func.count()).select_from(kind)
    before = session.scalar(count)
    with pytest.raises(TransactionError, match="add_all"):
        session.bulk_save_objects(given(new(*numbers, kind=kind) for numbers in ([], [1], [])))
    session.rollback()
    assert session.scalar(count) == before

    session.bulk_save_objects(given([kind(), kind()]))
    session.commit()
    assert session.scalar(count) == before + 2


def test_bulk_save_objects_cannot_update_a_detached_entity_without_its_messages(shop):
    session, thing = shop.session(), pickle.loads(pickle.dumps(shop.detached(1)))
    thing.name = "renamed"
    with pytest.raises(TransactionError, match="this Thing has recorded"):
        session.bulk_save_objects([thing])
    session.rollback()
    session.add(thing)
    thing.record(step(2))
    session.bulk_save_objects([thing])  # the session has the entity, so the commit writes its messages
    session.commit()
    assert shop.numbers() == [1, 2]


def test_bulk_save_objects_cannot_skip_a_listener_that_records(shop):
    def listen(listener):
        event.listen(Thing, "after_insert", listener)
        shop.world.cleanup.callback(event.remove, Thing, "after_insert", listener)

    session = shop.session()
    listen(lambda mapper, connection, thing: None)
    session.bulk_save_objects([Thing()])
    listen(lambda mapper, connection, thing: thing.record(step(1)))
    with pytest.raises(TransactionError, match="insert listener"):
        session.bulk_save_objects([Thing()])


def test_a_bulk_delete_leaves_a_loaded_entitys_message_to_the_commit(shop):
    session = shop.session(autoflush=False)
    session.get(Thing, 100).record(step(1))
    session.execute(delete(Thing))
    session.commit()
    assert shop.numbers() == [1]


def test_the_mixin_adds_no_mapped_attribute():
    assert set(inspect(Thing).attrs.keys()) == {"id", "name", "parts"}


def test_a_message_is_fixed_when_it_is_recorded(shop):
    class Count(Command, type="test.count", owner="counter"):
        n: list[int]

    session, thing, command = shop.session(), Thing(), Count(n=[1])
    thing.record(command)
    command.n.append(2)
    session.add(thing)
    session.commit()
    assert (shop.numbers(), shop.outbox("command")) == ([[1]], [1])


def test_a_bad_message_is_refused_at_record(shop):
    session = shop.session()
    for thing in (Thing(), session.get(Thing, 100)):
        for bad in (Step.model_construct(key="k", n="one"), Step(key="", n=1), Step, {"n": 1}, Event):
            with pytest.raises(ContractError):
                thing.record(bad)
        thing.record(step(1))
        session.add(thing)
    with pytest.raises(MessageTooLarge):
        thing.record(step(0, note="x" * (1 << 20)))
    session.commit()
    assert shop.numbers() == [1, 1]


def test_the_service_is_the_only_one_on_the_database_or_the_one_named(shop, monkeypatch):
    session, twin = shop.session(), shop.world.service("shop")
    session.get(Thing, 100).record(step(1))
    session.commit()
    other = shop.world.service("other")
    session.add(thing := new(2))
    with pytest.raises(ConfigurationError, match=r"other and .*shop share.*Thing.__service__"):
        session.commit()
    session.rollback()
    monkeypatch.setattr(Thing, "__service__", "other")
    with pytest.raises(ConfigurationError, match="must be a dostavka"):
        thing.record(step(0))
    monkeypatch.setattr(Thing, "__service__", other)
    session.add(thing)
    session.commit()
    assert shop.outbox("service") == [twin.full_name, other.full_name]


def test_no_service_and_no_table_are_clear_errors(new_database):
    class Loose(RecordsEvents):
        pass

    with pytest.raises(ConfigurationError, match="not mapped"):
        Loose().record(step(1))
    engine = create_engine(new_database("sqlite"))
    Base.metadata.create_all(engine)
    with Session(engine) as session, pytest.raises(ConfigurationError, match="no service is declared"):
        session.add(new(1))
        session.commit()
    engine.dispose()


def test_each_entity_writes_to_its_own_database(shop, new_database):
    other = Service("other", database=new_database("sqlite"))
    other.setup()
    engine = other.database.engine
    Hero.__table__.create(engine)
    with Session(binds={Thing: shop.engine, Hero: engine}) as session, session.begin():
        session.add_all([new(1), new(2, kind=Hero)])
    with engine.connect() as connection:
        assert connection.scalars(text("SELECT service FROM dostavka_outbox")).all() == [other.full_name]
    assert shop.numbers() == [1]
    engine.dispose()


@pytest.mark.parametrize("batch", [False, True])
def test_in_a_handler_the_message_is_the_handlers_and_dies_with_a_failed_attempt(shop, batch):
    world, middle, last = shop.world, shop.world.service("middle"), shop.world.subscriber("last", Other)
    failed, causes = [], []
    world.on(last, Other)(lambda message, ctx, work: causes.append((ctx.source, ctx.causation_id)))

    @(middle.on_batch if batch else middle.on)(Step, retry=QUICKLY)
    def handle(message, ctx):
        thing = Thing()
        thing.record(Other(key="k", n=1))
        ctx.session.add(thing)
        ctx.publish(Other(key="k", n=2))
        ctx.session.get(Thing, 100).record(Other(key="k", n=3))
        if not failed:
            failed.append(True)
            raise RuntimeError("the first attempt fails")

    (cause,) = world.publish(shop.service, step(0))
    world.start(last, middle, shop.service)
    world.expect(last, {"k": [1, 2, 3]})
    assert causes == [("middle", None if batch else cause)] * 3


def test_sqlmodel(shop):
    hero = new(1, kind=Hero)
    with sqlmodel.Session(shop.engine) as session:
        session.add(hero)
        session.commit()
        hero.record(step(2))
        session.refresh(hero)
        session.commit()
        session.refresh(hero)
    assert hero.model_dump() == {"id": 1}
    assert shop.numbers() == [1, 2]


def test_async_session(shop):
    url = make_url(shop.world.url("shop"))

    async def save():
        engine = create_async_engine(url.set(drivername="sqlite+aiosqlite") if url.host is None else url)
        async with AsyncSession(engine) as session:
            session.add(new(1))
            await session.commit()
            thing = await session.get(Thing, 100)
            thing.record(step(0))
            await session.rollback()
            thing.record(step(2))
            await session.commit()
        await engine.dispose()

    asyncio.run(save())
    assert shop.numbers() == [1, 2]


def test_an_async_handler_keeps_the_order_of_record_and_publish(namespace, new_database):
    world = World(Async("postgresql", "asyncpg"), None, namespace, new_database)
    with world.cleanup:
        middle, last = world.service("middle"), world.subscriber("last", Other)
        Base.metadata.create_all(world.engine(middle))

        @middle.on(Step)
        async def handle(message, ctx):
            ctx.session.add(thing := Thing())
            for n in (0, 2):
                ctx.publish(Other(key="k", n=n))
                thing.record(Other(key="k", n=n + 1))
            ctx.publish(Other(key="k", n=4))

        world.start(last, middle)
        world.publish(middle, step(0))
        world.expect(last, {"k": [0, 1, 2, 3, 4]})
