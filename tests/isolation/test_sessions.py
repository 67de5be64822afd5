"""A handler's session comes from the application's factory, and behaves as a web request's does."""

import pytest
from sqlalchemy import event, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Mapped, Session, mapped_column, with_loader_criteria

from dostavka import Retry
from tests.isolation.support import (
    ONCE,
    SQLALCHEMY,
    SQLALCHEMY_ON_POSTGRESQL,
    Base,
    Effect,
    application,
    dead,
    expect,
    new_engine,
    on_stacks,
    scalar,
    start_with,
    with_session,
)
from tests.waiting import until
from tests.world import Other, Step, World, record, steps


class Name(Base):
    __tablename__ = "names"
    name: Mapped[str] = mapped_column(primary_key=True)


def add_effect(work, step):
    work.session.add(Effect(effect_key=step.key, n=step.n))


@on_stacks(SQLALCHEMY, always=["postgresql"])
def test_a_filter_on_the_applications_factory_applies_to_handlers(world):
    app, seen = application(world), []
    world.query(app.service, "INSERT INTO effects (effect_key, n) VALUES ('kept', 0), ('deleted', -1)")

    @event.listens_for(app.sessions, "do_orm_execute")
    def hide_deleted(state):
        if state.is_select:
            state.statement = state.statement.options(with_loader_criteria(Effect, Effect.n >= 0))

    @world.on(app.service, Step)
    def handle(step, ctx, work):
        seen.append(with_session(work, lambda session: session.scalars(select(Effect.effect_key)).all()))

    start_with(world, app.service, [Step(key="a", n=0)])

    assert until(lambda: seen) == [["kept"]]


@on_stacks(SQLALCHEMY)
def test_each_message_gets_a_new_session_of_the_factorys_class_and_options(world):
    class ShopSession(Session):
        pass

    options = {"autoflush": False, "expire_on_commit": False, "info": {"region": "eu"}}
    app, sessions, found = application(world, ShopSession, lambda engine: options), [], []

    def look(session):
        sessions.append(session)
        found.append((session.autoflush, session.expire_on_commit, session.info.get("region")))
        assert "user" not in session.info
        assert not list(session)
        session.info["user"] = "the last message's"

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        with_session(work, look)
        add_effect(work, step)

    events, expected = steps(keys=2, each=5)
    start_with(world, app.service, events)

    expect(world, app.service, expected)
    assert all(isinstance(session, ShopSession) for session in sessions)
    assert len(set(sessions)) == len(events)
    assert set(found) == {(False, False, "eu")}


@on_stacks(SQLALCHEMY, always=["postgresql"])
def test_a_model_that_is_bound_to_another_database_is_written_there(world, new_database):
    elsewhere = World(world.stack, None, world.namespace, new_database)
    world.cleanup.enter_context(elsewhere.cleanup)
    archive = new_engine(world, elsewhere.url("catalog"))
    app = application(world, options=lambda engine: {"binds": {Effect: archive}})

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        record(step, ctx, work)
        work.session.add(Effect(effect_key="archived", n=step.n))

    events, expected = steps(keys=1, each=3)
    start_with(world, app.service, events)

    expect(world, app.service, expected)
    elsewhere.expect(app.service, {"archived": [0, 1, 2]})


def bound_by_model(world):
    return application(world, options=lambda engine: {"binds": {Effect: engine}})


def bound_by_get_bind(world):
    class RoutingSession(Session):
        def get_bind(self, *arguments, **options):
            return app.engine

    app = application(world, RoutingSession)
    return app


@on_stacks(SQLALCHEMY, always=["postgresql"])
@pytest.mark.parametrize("bound", [bound_by_model, bound_by_get_bind])
def test_a_session_that_routes_to_the_services_own_engine_commits_with_the_receipt(world, bound):
    app = bound(world)

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        add_effect(work, step)
        with_session(work, lambda session: session.commit())
        if step.key == "failing":
            raise RuntimeError("after its own commit")

    start_with(world, app.service, [Step(key="failing", n=0), Step(key="a", n=0), Step(key="a", n=1)])

    expect(world, app.service, {"a": [0, 1]}, dead_keys=["failing"])


@on_stacks(SQLALCHEMY_ON_POSTGRESQL)
@pytest.mark.parametrize("handler_commits", [False, True], ids=["plain", "handler_calls_commit"])
def test_after_commit_fires_once_after_each_real_commit(world, handler_commits):
    app, fired = application(world), []
    world.query(
        app.service, "CREATE TABLE parts (id int PRIMARY KEY, parent int REFERENCES parts INITIALLY DEFERRED)"
    )

    @event.listens_for(app.sessions, "after_commit")
    def note(session):
        step = session.info["step"]
        is_visible = step.n in world.effects(app.service).get(step.key, [])
        fired.append((step.key, step.n, is_visible))

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        work.session.info["step"] = step
        record(step, ctx, work)
        if step.key == "orphan":
            work.execute("INSERT INTO parts VALUES (1, 404)")
        if handler_commits:
            with_session(work, lambda session: session.commit())

    events, expected = steps(keys=2, each=3)
    runtime = start_with(world, app.service, [*events[:3], Step(key="orphan", n=0), *events[3:]])

    expect(world, app.service, expected, dead_keys=["orphan"])
    runtime.stop()
    assert sorted(fired) == sorted((step.key, step.n, True) for step in events)
    assert "foreign key" in dead(app.service)["orphan"]


@on_stacks(SQLALCHEMY, always=["postgresql"])
def test_what_before_commit_writes_commits_with_the_receipt_and_its_error_fails_the_attempt(world):
    app = application(world)

    @event.listens_for(app.sessions, "before_commit")
    def audit(session):
        step = session.info["step"]
        session.add(Effect(subscription="audit", effect_key=step.key, n=step.n))
        if step.key == "forbidden":
            raise PermissionError("the audit refuses it")

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        work.session.info["step"] = step
        record(step, ctx, work)

    events, expected = steps(keys=2, each=2)
    start_with(world, app.service, [Step(key="forbidden", n=0), *events])

    expect(world, app.service, expected, dead_keys=["forbidden"])
    assert world.effects(app.service, "audit") == expected
    assert "the audit refuses it" in dead(app.service)["forbidden"]


@on_stacks(SQLALCHEMY)
def test_a_session_fires_the_same_events_as_in_a_web_request(world):
    app, fired = application(world), {"good": [], "bad": []}

    def listen(name):
        event.listen(app.sessions, name, lambda session, *_: fired[session.info["key"]].append(name))

    for name in ("after_begin", "before_commit", "after_flush", "after_commit", "after_rollback"):
        listen(name)

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        work.session.info["key"] = step.key
        scalar(work, "SELECT 1")
        add_effect(work, step)
        if step.key == "bad":
            raise RuntimeError("no")

    runtime = start_with(world, app.service, [Step(key="good", n=0), Step(key="bad", n=0)])

    expect(world, app.service, {"good": [0]}, dead_keys=["bad"])
    runtime.stop()
    assert fired == {
        "good": ["after_begin", "before_commit", "after_flush", "after_commit"],
        "bad": ["after_begin", "after_rollback"],
    }


@on_stacks(SQLALCHEMY_ON_POSTGRESQL, always=["postgresql"])
def test_a_schema_map_applies_to_its_own_message_and_not_to_the_library(world):
    app = application(world)
    world.query(app.service, "CREATE SCHEMA acme; CREATE TABLE acme.effects (LIKE effects INCLUDING ALL)")
    mapped = {"schema_translate_map": {None: "acme"}}

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        if step.n % 2 == 0:
            with_session(work, lambda session: session.connection(execution_options=mapped))
        add_effect(work, step)
        ctx.publish(Other(key="follow-up", n=step.n))

    world.on(app.service, Other, retry=ONCE)(record)
    start_with(world, app.service, steps(keys=1, each=4)[0])

    expect(world, app.service, {"k0": [1, 3], "follow-up": [0, 1, 2, 3]})
    assert world.query(app.service, "SELECT n FROM acme.effects ORDER BY id") == [(0,), (2,)]


@on_stacks(SQLALCHEMY_ON_POSTGRESQL, always=["postgresql"])
def test_the_execution_options_of_the_factorys_engine_apply_to_handlers(world):
    options = {"schema_translate_map": {None: "acme"}, "isolation_level": "REPEATABLE READ"}
    app = application(world, options=lambda engine: {"bind": engine.execution_options(**options)})
    world.query(app.service, "CREATE SCHEMA acme; CREATE TABLE acme.effects (LIKE effects INCLUDING ALL)")
    levels = set()

    @world.on(app.service, Step, retry=ONCE)
    def handle(step, ctx, work):
        levels.add(scalar(work, "SHOW transaction_isolation"))
        add_effect(work, step)
        record(step, ctx, work)

    events, expected = steps(keys=1, each=4)
    start_with(world, app.service, events)

    expect(world, app.service, expected)
    assert world.query(app.service, "SELECT count(*) FROM acme.effects") == [(4,)]
    assert levels == {"repeatable read"}


@on_stacks(SQLALCHEMY_ON_POSTGRESQL, always=["postgresql"])
def test_an_isolation_level_and_other_execution_options_end_with_their_message(world):
    catalog, found = world.service("catalog", connections=1), {}

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        options = {"isolation_level": "SERIALIZABLE", "shop": "acme"} if step.n % 2 else None
        connection = with_session(work, lambda session: session.connection(execution_options=options))
        found[step.n] = (
            scalar(work, "SHOW transaction_isolation"),
            connection.get_execution_options().get("shop"),
        )
        record(step, ctx, work)

    events, expected = steps(keys=1, each=6)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert list(found.values()) == [("read committed", None), ("serializable", "acme")] * 3


@on_stacks(SQLALCHEMY, always=["postgresql"])
def test_what_a_handler_puts_on_its_connection_does_not_reach_the_next_message(world):
    catalog, statements = world.service("catalog", connections=1), []

    def watch(session):
        connection = session.connection()
        assert "watched" not in connection.get_execution_options()
        connection.execution_options(watched=True)
        event.listen(
            connection, "before_execute", lambda _, statement, *rest: statements.append(str(statement))
        )

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        with_session(work, watch)
        scalar(work, "SELECT 42")
        record(step, ctx, work)

    events, expected = steps(keys=1, each=4)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert statements.count("SELECT 42") == len(events)


@on_stacks(SQLALCHEMY)
def test_a_duplicate_inside_a_savepoint_arrives_as_sqlalchemys_own_error(world):
    catalog, caught = world.service("catalog"), []
    world.query(catalog, "CREATE TABLE names (name varchar(20) PRIMARY KEY)")
    world.query(catalog, "INSERT INTO names VALUES ('taken')")

    def with_sql(work):
        work.execute("INSERT INTO names VALUES ('taken')")

    def with_the_orm(work):
        work.session.add(Name(name="taken"))

    @world.on(catalog, Step, retry=ONCE)
    def handle(step, ctx, work):
        insert = with_the_orm if step.n % 2 else with_sql
        try:
            with work.savepoint():
                insert(work)
        except IntegrityError as error:
            caught.append(error)
        record(step, ctx, work)

    events, expected = steps(keys=1, each=4)
    start_with(world, catalog, events)

    expect(world, catalog, expected)
    assert len(caught) == len(events)


@on_stacks(SQLALCHEMY_ON_POSTGRESQL)
def test_an_error_at_the_commit_is_sqlalchemys_own_for_the_retry_policy(world):
    catalog = world.service("catalog")
    world.query(catalog, "CREATE TABLE names (name text UNIQUE INITIALLY DEFERRED)")

    @world.on(catalog, Step, retry=Retry(delay=600, on={IntegrityError: ONCE}))
    def handle(step, ctx, work):
        work.execute("INSERT INTO names VALUES ('twice'), ('twice')")

    start_with(world, catalog, [Step(key="a", n=0)])

    expect(world, catalog, {}, dead_keys=["a"], timeout=10)
