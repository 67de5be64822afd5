"""A limited service as a process of its own. It logs when each call starts and ends."""

import json
import os
import time
from pathlib import Path

from dostavka import Limit, RetryAfter, Service
from tests.limits.support import Call

settings = json.loads(os.environ["LIMITS_APP"])
service = Service("carrier", database=settings["database"], namespace=settings["namespace"])
log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event, call):
    os.write(log, f"{event} {time.time()} {os.getpid()} {call.key} {call.n}\n".encode())


@service.on(Call, limit=Limit(name="api", **settings["limit"]))
def handle(call, ctx):
    note("start", call)
    while call.tenant == "slow" and not Path(settings["log"] + ".go").exists():
        time.sleep(0.02)
    time.sleep(settings["seconds"])
    note("end", call)
    if call.tenant == "refused":
        raise RetryAfter(600, pause_limit=True)
