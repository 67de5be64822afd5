"""`APP` as a factory, services with no database, and several services in one process."""

import json
import sys

import pytest
from click.testing import CliRunner

from dostavka import Service
from dostavka.cli import main
from dostavka.errors import ConfigurationError
from dostavka.processors import Publish, source
from tests.docs import Page
from tests.waiting import until
from tests.world import Step

PAGE = "how-to/structure-an-application.md"

FACTORIES = """
from dostavka import Service

def raises():
    raise KeyError("DATABASE_URL")

def forgets_to_return():
    Service("shop", database=None)

def needs(settings):
    pass

async def awaited():
    pass

def works():
    return Service("shop", database=None)
"""


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("status made:raises", "raised KeyError: 'DATABASE_URL'"),
        ("status made:forgets_to_return", "returns a NoneType"),
        ("status made:needs", "must take no arguments"),
        ("status made:awaited", "plain def"),
        ("status made:works()", "database=None"),
        ("setup made:works", "database=None"),
        ("run made:works made:works()", "give each one once"),
    ],
)
def test_a_bad_app_is_refused_by_name(tmp_path, monkeypatch, arguments, names):
    (tmp_path / "made.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.delitem(sys.modules, "made", raising=False)

    result = CliRunner().invoke(main, arguments.split())

    assert result.exit_code == 1 and names in result.output


def test_a_service_with_no_database_takes_any_declaration_and_does_nothing_else():
    service = Service("shop", database=None)
    service.subscription("theirs", queue="their-queue")
    source("timers", Step).stateful(int, lambda step, ctx: None, on_timer=lambda name, ctx: None).to(
        Publish()
    ).attach(service)

    for call in (service.start, service.setup, lambda: service.publish(None, Step(key="a", n=0))):
        with pytest.raises(ConfigurationError, match="database=None"):
            call()


def test_the_pages_contracts_need_no_database_and_its_services_share_a_process(tmp_path):
    page, log = Page(PAGE, tmp_path), tmp_path / "log"
    page.env.pop("DATABASE_URL", None)
    exported = page.run("dostavka", "contracts", "export", "app:create_billing", "app:create_shop", "--json")
    assert len(json.loads(exported.stdout)["written"]) == 3

    page.env["DATABASE_URL"] = f"sqlite:///{tmp_path}/shop.db"
    page.write(
        "order.py",
        "import app, contracts\n"
        "shop, billing = app.create_shop(), app.create_billing()\n"
        "shop.setup(), billing.setup()\n"
        "with shop.database.engine.begin() as connection:\n"
        "    shop.publish(connection, contracts.OrderPlaced(order_id=7))\n",
    )
    page.run(sys.executable, "order.py")
    with page.start("sh", "-c", "exec dostavka run app:create_shop app:create_billing > log 2>&1") as process:
        until(lambda: log.exists() and "invoiced order 7" in log.read_text(), message=log.read_text)
    assert process.returncode == 0
    assert "shop has stopped" in log.read_text() and "billing has stopped" in log.read_text()
