"""Runs the three services, crashes one, and shows what each database holds. Earlier runs' data is kept."""

import json
import os
import shlex
import signal
import sys
import time

import httpx
from rich import box
from rich.console import Console
from rich.table import Table
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from dostavka import DostavkaError, Service, operations

from . import audit, catalog, editorial
from .prepare import prepare
from .processes import Processes
from .settings import BROKER_URL, DATABASE_URL, FOLDER

SERVICES = ("editorial", "catalog", "audit")
ARTICLES = {
    "article-107": {"title": "HTTP и кеширование", "url": "/articles/http-cache.html"},
    "article-108": {"title": "Queues in practice", "url": "/articles/queues.html"},
    "article-109": {"title": "Life after a crash", "url": "/articles/crash.html"},
}

console = Console(highlight=False, markup=False, soft_wrap=True)


class Editor:
    """A client of the API that remembers what was accepted."""

    def __init__(self, url: str) -> None:
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.events: list[str] = []
        self.revisions: dict[str, int] = {}

    def is_connected(self) -> bool:
        try:
            return self.http.get("/openapi.json").is_success
        except httpx.ConnectError:
            return False

    def ask(self, verb: str, article: str, **changes: object) -> None:
        revision = self.http.get(f"/articles/{article}").json().get("revision", 0)
        request = {"revision": revision, **(ARTICLES[article] if verb == "publish" else {}), **changes}
        response = self.http.post(f"/articles/{article}/{verb}", json=request)
        console.print(f"   {verb:8} {article}  {response.status_code} ", end="")
        if response.is_client_error:
            why = response.json()["detail"]
            why = why if isinstance(why, str) else f"{why[0]['loc'][-1]}: {why[0]['msg']}"
            console.print(f"refused, {why}", style="yellow")
            return
        answer = response.raise_for_status().json()
        self.events.append(answer["event_id"])
        self.revisions[article] = answer["revision"]
        console.print(f"{answer['status']}, revision {answer['revision']}", style="green")

    def wait_for(self, *subscribers: Service) -> None:
        """Return once these services have handled the event of every accepted request."""
        for event_id in self.events:
            operations.settled(event_id, editorial.service, *subscribers, timeout=120)


def entries() -> list[catalog.Entry]:
    with Session(catalog.engine) as session:
        return list(session.scalars(select(catalog.Entry).order_by(catalog.Entry.article_id)))


def records() -> list[audit.Record]:
    with Session(audit.engine) as session:
        return list(session.scalars(select(audit.Record).order_by(audit.Record.number)))


def step(title: str) -> None:
    console.print(f"\n{title}", style="bold")


def table(title: str, columns: str, rows: list[tuple[object, ...]]) -> None:
    step(title)
    grid = Table(*columns.split(), box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for row in rows:
        grid.add_row(*(f"{cell} " for cell in row))
    console.print(grid, soft_wrap=False)


def wait_for_api(editor: Editor, processes: Processes) -> None:
    deadline = time.monotonic() + 120
    while not editor.is_connected():
        for name, process in processes.running.items():
            if process.poll() is not None:
                sys.exit(f"{name} has stopped; see {FOLDER / name}.log")
        if time.monotonic() > deadline:
            sys.exit(f"The API has not started; see the logs in {FOLDER}")
        time.sleep(0.1)


def play(processes: Processes) -> Editor:
    step("1. Start three processes")
    for name in SERVICES:
        console.print(f"   {name:9} pid {processes.start(name)}, log in {FOLDER / name}.log")
    editor = Editor(processes.url)
    wait_for_api(editor, processes)
    console.print(f"   the API answers at {processes.url}")

    step("2. Publish: an article and its event commit together")
    editor.ask("publish", "article-107")
    editor.ask("publish", "article-108")
    editor.wait_for(catalog.service, audit.service)
    console.print("   catalog and audit have both")

    step("3. A refused request emits nothing")
    editor.ask("publish", "article-107", revision=0)
    editor.ask("publish", "article-109", title="")

    step("4. Kill the catalog, and carry on")
    console.print(f"   SIGKILL to pid {processes.kill('catalog')}", style="red")
    editor.ask("withdraw", "article-107")
    editor.ask("publish", "article-109")
    editor.ask("publish", "article-108", title="Queues, revised")
    editor.wait_for(audit.service)
    console.print("   audit has them all")
    behind = editor.revisions.items() - {(entry.article_id, entry.revision) for entry in entries()}
    console.print(f"   the catalog is behind on {len(behind)} articles")

    step("5. Restart the catalog")
    console.print(f"   catalog   pid {processes.start('catalog')}")
    editor.wait_for(catalog.service)
    console.print("   the catalog has caught up")
    return editor


def report(editor: Editor, earlier: int) -> None:
    rows = [(e.article_id, e.revision, "yes" if e.visible else "no", e.title, e.url) for e in entries()]
    table("The catalog holds", "article rev visible title link", rows)
    kept = [json.loads(record.envelope) for record in records()[earlier:]]
    table(
        "The audit log holds" + (f", after {earlier} envelopes from earlier runs" if earlier else ""),
        "event type article rev",
        [(one["eventId"], one["type"], one["articleId"], one["revision"]) for one in kept],
    )
    console.print(f"\n{len(editor.events)} requests accepted, {len(kept)} envelopes stored.", style="bold")

    step("Look at this run's data")
    command, apps = shlex.quote(write_launcher()), [f"{__package__}.{name}:service" for name in SERVICES]
    console.print(f"   {command} status {apps[1]}")
    console.print(f"   {command} trace {editor.events[2]} {' '.join(apps)}")
    console.print(f"   {command} console {' '.join(apps)}")


def write_launcher() -> str:
    """`dostavka` with this run's settings, so that the commands to paste need not show a password."""
    names = ("DATABASE_URL", "BROKER_URL", "DEMO_NAMESPACE", "DEMO_FOLDER")
    lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in names if name in os.environ]
    lines = ["#!/bin/sh", f"unset {' '.join(names)}", *lines, f"cd {shlex.quote(os.getcwd())}"]
    launcher = FOLDER / "dostavka"
    launcher.touch(mode=0o700)
    launcher.write_text("\n".join([*lines, f'exec {shlex.quote(sys.executable)} -m dostavka "$@"\n']))
    return str(launcher)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the children are stopped too
    database = "PostgreSQL" if DATABASE_URL else "SQLite"
    how = "a database per service, through RabbitMQ" if BROKER_URL else "one database, no broker"
    console.print(f"Dostavka: editorial API -> catalog, audit ({database}, {how})", style="bold")
    try:
        prepare()
    except DostavkaError as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(f"Cannot use the database; check DATABASE_URL and the server: {error.orig}")
    earlier, processes = len(records()), Processes(FOLDER)
    try:
        editor = play(processes)
    except operations.Unsettled as error:
        sys.exit(f"Gave up waiting: {error}. See the logs in {FOLDER}")
    finally:
        processes.stop()
    report(editor, earlier)


if __name__ == "__main__":
    main()
