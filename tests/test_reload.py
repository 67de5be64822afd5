"""`dostavka run --reload`, as a developer at a terminal meets it."""

import os
import subprocess
import sys

from tests.waiting import until

APP = """
from sqlalchemy.orm import Session
from dostavka import Event, Retry, Service

service = Service("shop", database="sqlite:///shop.db")

class Placed(Event, type="order.placed"):
    customer: str

@service.on(Placed, retry=Retry(attempts=1))
def welcome(event, ctx):
    {body}

service.setup()
with Session(service.database.engine) as session, session.begin():
    service.publish(session, Placed(customer="Ada"))
"""


def test_a_change_restarts_the_service_and_errors_show_whole(tmp_path):
    app, output = tmp_path / "shop.py", tmp_path / "output.txt"
    app.write_text(APP.format(body='raise KeyError(f"{event.customer}\\x1b[2J amqp://u:hunter2@h")'))
    command = [sys.executable, "-m", "dostavka", "run", "shop:service", "--reload"]

    def wait_for(text):
        until(lambda: text in output.read_text(), 60)

    with (
        output.open("w") as terminal,
        subprocess.Popen(command, cwd=tmp_path, stdout=terminal, stderr=terminal) as process,
    ):
        try:
            wait_for("KeyError: 'Ada")
            assert "in welcome" in output.read_text()
            assert "hunter2" not in output.read_text()
            assert "\x1b" not in output.read_text()

            app.write_text("def broken():\n    return 1 / 0\nbroken()")
            wait_for("cannot import shop")
            assert "line 2, in broken" in output.read_text()

            app.write_text(APP.format(body='import os; print("pid", os.getpid(), "welcomed", flush=True)'))
            wait_for(" welcomed\n")
        finally:
            process.terminate()

    assert process.returncode == 0
    child = int(output.read_text().rpartition("pid ")[2].split()[0])
    assert not os.path.exists(f"/proc/{child}")
