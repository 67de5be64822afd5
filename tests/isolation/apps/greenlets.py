"""For `python -m gevent.monkey`: a handler's commit must wait for a request in another greenlet."""

import psycopg
from sqlalchemy import make_url

from tests.isolation.apps import on, service, settings
from tests.waiting import until
from tests.world import Step, record

URL = make_url(settings["url"]).set(drivername="postgresql").render_as_string(hide_password=False)


@on(Step)
def handle(step, ctx, work):
    record(step, ctx, work)
    work.execute("INSERT INTO names VALUES ('tea')")  # The constraint is deferred, so the commit waits.


with psycopg.connect(URL) as request, psycopg.connect(URL, autocommit=True) as observer:
    request.execute("INSERT INTO names VALUES ('tea')")
    print("the request holds the name", flush=True)
    blocked = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY(pg_blocking_pids(pid))"
    with service.start():
        until(lambda: observer.execute(blocked, [request.info.backend_pid]).fetchone())
        request.rollback()
        print("the request has let go", flush=True)
