"""The application that `dostavka run` loads in these tests. FAULT_APP holds its settings, as JSON."""

import faulthandler
import json
import os
import pkgutil
import signal
import threading

from dostavka import Retry, Service
from tests.stacks import Work
from tests.world import Step, record

faulthandler.register(signal.SIGUSR1)
settings = json.loads(os.environ["FAULT_APP"])
service = Service(settings["name"], **settings["service"])


def handle(event, ctx):
    record(event, ctx, Work(service, ctx.session))
    if event.note == "exit":
        os._exit(9)
    if event.note == "hang":
        threading.Event().wait()


def plant(action, when, target):
    """Have the process signal itself, once, before or after a call of `module:path`."""
    holder, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(holder)
    original, once = getattr(owner, name), threading.Lock()

    def trapped(*arguments, **options):
        if not once.acquire(blocking=False):
            return original(*arguments, **options)
        if when == "before":
            signal.raise_signal(signal.Signals[action])
        result = original(*arguments, **options)
        if when == "after":
            signal.raise_signal(signal.Signals[action])
        return result

    setattr(owner, name, trapped)


if service.name != "shop":
    retry = Retry(attempts=settings.get("attempts", 3), delay=0.01)
    service.on(Step, retry=retry, timeout=settings.get("timeout", 300))(handle)
if "trap" in settings:
    plant(*settings["trap"])
