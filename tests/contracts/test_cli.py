import json
import subprocess
import sys

import pytest

APP = """
from dostavka import Event, Service

class Paid(Event, type="order.paid", key="order_id"):
    '''Оплата.'''
    order_id: int
    {field}

{rest}
"""
URLS = 'database="postgresql+psycopg://u:hunter2@127.0.0.1:1/x", broker="amqp://u:hunter2@127.0.0.1:1"'
SHOP = f'service = Service("shop", {URLS}, publishes=[Paid])'
AUDIT = f"""
service = Service("audit", {URLS})

@service.on(Paid)
def record(event, ctx): ...
"""
V2 = """
class PaidV2(Paid, version=2):
    currency: str
"""
UPCAST = """
@service.upcast(Paid, PaidV2)
def up(old): ...
"""


class Project:
    def __init__(self, root):
        self.root = root
        self.write("shop", SHOP)
        self.write("audit", AUDIT)

    def write(self, name, rest, field=""):
        (self.root / f"{name}.py").write_text(APP.format(field=field, rest=rest), encoding="utf-8")

    def run(self, command, *, fails=False):
        program = [sys.executable, "-B", "-c", "from dostavka.cli import main; main()", "contracts"]
        done = subprocess.run([*program, *command.split()], cwd=self.root, capture_output=True, text=True)
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        assert "hunter2" not in done.stdout + done.stderr
        return done


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_changing_a_contract(project):
    both = "shop:service audit:service"
    project.run(f"export {both}")
    exported = project.root / "contracts/shop/publishes/order.paid.v1.json"
    before = exported.read_bytes()

    project.write("shop", SHOP, "currency: str")
    [found] = json.loads(project.run("check shop:service --json", fails=True).stdout)["breaks"]
    assert (found["field"], found["version"]) == ("currency", 1)
    assert "currency" in project.run("export shop:service", fails=True).stderr
    assert exported.read_bytes() == before

    project.write("shop", V2 + SHOP.replace("[Paid]", "[PaidV2]"))
    assert "does not know this version" in project.run(f"check {both}", fails=True).stdout
    upgraded = V2 + AUDIT.replace("on(Paid)", "on(PaidV2)")
    project.write("audit", upgraded + UPCAST)
    assert "compatible changes" in project.run(f"check {both}").stdout

    project.write("audit", upgraded)
    assert "no longer reads it" in project.run(f"check {both}", fails=True).stdout
    assert len(json.loads(project.run(f"export {both} --force --json").stdout)["removed"]) == 2
    assert json.loads(project.run(f"check {both} --json").stdout)["notes"] == []


def test_exported_files_as_people_save_them(project):
    project.run("export shop:service")
    exported = project.root / "contracts/shop/publishes/order.paid.v1.json"
    exported.write_bytes(b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert project.run("check shop:service").stdout == "No breaking changes in 1 contract.\n"

    exported.write_text("<<<<<<< HEAD\n")
    assert "order.paid.v1.json" in project.run("check shop:service", fails=True).stderr
    project.run("export shop:service --force")
    assert json.loads(exported.read_bytes())["required"] == ["order_id"]


def test_check_does_not_pass_with_nothing_to_compare(project):
    assert "contracts export" in project.run("check shop:service", fails=True).stderr
    assert "typo" in project.run("check shop:service audit:service --dir typo", fails=True).stderr
    assert "only against the other" in project.run("check shop:service audit:service").stdout


def test_asyncapi_needs_no_server(project):
    api = json.loads(project.run("asyncapi audit:service").stdout)
    assert (api["info"]["title"], list(api["channels"])) == ("audit", ["dostavka.audit"])
