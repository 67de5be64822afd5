"""`dostavka setup` and `dostavka run`, as the processes that an operator starts."""

import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from sqlalchemy import inspect, make_url

from dostavka.cli import main
from dostavka.errors import SchemaError
from dostavka.store import migrations
from tests.servers import free_port
from tests.stacks import Blocking
from tests.waiting import until
from tests.world import Step, World, steps

APP = """
import os, pathlib, time
from sqlalchemy import text
from dostavka import Event, Service

class Step(Event, type="test.step", key="key"):
    key: str
    n: int
    note: str = ""

service = Service("catalog", database={database!r}, broker={broker!r}, namespace={namespace!r})

def pause(name):
    pathlib.Path(f"{{name}}-{{os.getpid()}}").touch()
    while not os.path.exists("go"):
        time.sleep(0.002)

@service.on(Step)
def handle(event, ctx):
    pause("handling")
    ctx.session.execute(
        text("INSERT INTO effects (subscription, effect_key, n) VALUES ('catalog', :key, :n)"), event.model_dump()
    )
"""


def second_step(dialect):
    return [f"ALTER TABLE {dialect.table(name)} ADD COLUMN extra integer" for name in ("outbox", "inbox")]


@pytest.fixture(params=["postgresql", "sqlite"])
def world(request, namespace, new_database):
    world = World(Blocking(request.param), None, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def start(tmp_path, world):
    def start(command, extra="", **settings):
        settings = {"database": world.url("catalog"), "broker": None, "namespace": world.namespace} | settings
        name = f"app{len(list(tmp_path.glob('*.py')))}"
        (tmp_path / f"{name}.py").write_text(APP.format(**settings) + extra)
        process = subprocess.Popen(
            [sys.executable, "-m", "dostavka", command, f"{name}:service"],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        world.cleanup.enter_context(process)
        world.cleanup.callback(process.kill)
        return process

    return start


def finish(process, code):
    output = process.communicate(timeout=90)[0]
    assert process.returncode == code, output
    return output


def layout(engine):
    found = inspect(engine)
    return {table: [one["name"] for one in found.get_columns(table)] for table in found.get_table_names()}


def test_setups_at_once_all_succeed_and_one_creates(world, start, tmp_path):
    processes = [start("setup", "pause('ready')") for _ in range(3)]
    until(lambda: len(list(tmp_path.glob("ready-*"))) == 3, 90)
    (tmp_path / "go").touch()
    outputs = [finish(process, 0) for process in processes]
    assert sorted("are created" in output for output in outputs) == [False, False, True]
    assert world.query(world.service("catalog"), "SELECT count(*) FROM dostavka_schema") == [
        (len(migrations.STEPS),)
    ]


@pytest.mark.parametrize(("schema", "fix"), [("missing", "setup"), ("old", "setup"), ("newer", "upgrade")])
def test_run_on_the_wrong_schema_names_the_fix_and_changes_nothing(world, start, schema, fix):
    service, extra = world.service("catalog"), ""
    if schema != "missing":
        service.setup()
    if schema == "old":
        extra = (
            "from dostavka.store.migrations import STEPS\nSTEPS.append(lambda _: ['CREATE TABLE t (n int)'])"
        )
    if schema == "newer":
        world.query(service, "INSERT INTO dostavka_schema (version) VALUES (99)")
        with pytest.raises(SchemaError, match="version 99"):
            service.setup()
    before = layout(world.engine(service))
    (line,) = finish(start("run", extra), 1).splitlines()
    assert {"setup": "`dostavka setup", "upgrade": "upgrade dostavka"}[fix] in line
    assert layout(world.engine(service)) == before


def test_an_upgrade_keeps_stored_messages(world, monkeypatch):
    shop, catalog = world.service("shop"), world.subscriber()
    events, effects = steps(2, 4)
    catalog.setup()
    with world.start(shop):
        world.publish(shop, *events[:4])
        until(lambda: world.count(catalog, "inbox") == 4)
    world.publish(shop, *events[4:])
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, second_step])
    world.start(shop, catalog)
    assert "extra" in layout(world.engine(shop))["dostavka_outbox"]
    world.expect(catalog, effects)


def test_a_failed_upgrade_leaves_the_old_version_whole(world, monkeypatch):
    service = world.service("shop")
    service.setup()
    before = layout(world.engine(service))
    with monkeypatch.context() as patch, pytest.raises(Exception, match="nonsense"):
        patch.setattr(migrations, "STEPS", [*migrations.STEPS, lambda one: [*second_step(one), "nonsense"]])
        service.setup()
    assert layout(world.engine(service)) == before
    service.database.connection().run(migrations.check)


def test_sigterm_lets_the_running_handler_commit(world, start, tmp_path):
    shop, catalog = world.service("shop"), world.subscriber()
    catalog.setup()
    world.start(shop)
    process = start("run")
    world.publish(shop, Step(key="k", n=1))
    until(lambda: list(tmp_path.glob("handling-*")), 90)
    process.send_signal(signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    (tmp_path / "go").touch()
    output = finish(process, 0)
    assert "catalog is running" in output
    assert "Traceback" not in output
    assert world.effects(catalog) == {"k": [1]}
    assert world.count(catalog, "inbox") == 0


@pytest.mark.parametrize("world", ["postgresql"], indirect=True)
def test_no_output_shows_a_password(world, start, rabbitmq):
    database, broker, wrong = make_url(world.url("catalog")), make_url(rabbitmq), "wr0ng-s3cret"

    def changed(url, **parts):
        return url.set(**parts).render_as_string(hide_password=False)

    outputs = [finish(start("setup", broker=rabbitmq), 0)]
    running = start("run", broker=rabbitmq)
    failing = [
        start("setup", database=changed(database, database="no_such_database")),
        start("run", database=changed(database, host="127.0.0.1", port=free_port(), password=wrong)),
        start("setup", broker=rabbitmq.replace(f":{broker.password}@", f":{wrong}@")),
    ]
    for process in failing:
        (line,) = finish(process, 1).splitlines()
        outputs.append(line)
    while "is running" not in outputs[-1]:
        outputs.append(running.stdout.readline())
        assert outputs[-1], outputs
    running.terminate()
    outputs.append(finish(running, 0))
    for password in (database.password, broker.password, wrong):
        assert f":{password}@" not in "".join(outputs)
    assert wrong not in "".join(outputs)


@pytest.mark.parametrize(
    ("app", "advice"),
    [
        ("wrong_app", "module:attribute"),
        ("wrong_app:", "module:attribute"),
        ("no_such_app:service", "No module named 'no_such_app'"),
        ("wrong_app:servce", "did you mean wrong_app:service"),
        ("wrong_app:number", "name a dostavka.Service"),
        ("broken_app:service", "ZeroDivisionError"),
    ],
)
def test_a_wrong_app_name_gets_one_line_of_advice(app, advice, tmp_path, monkeypatch):
    (tmp_path / "wrong_app.py").write_text(
        "import dostavka\nnumber = 1\nservice = dostavka.Service('shop', database='sqlite://')"
    )
    (tmp_path / "broken_app.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for command in ("setup", "run"):
        result = CliRunner().invoke(main, [command, app])
        (line,) = result.output.splitlines()
        assert (result.exit_code, advice in line) == (1, True), line
