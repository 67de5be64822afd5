"""A handler whose commit hook takes half a second."""

import time

from django.db import transaction

from tests.isolation.apps import on, service, stack
from tests.with_django.stack import DJANGO
from tests.world import Step, record

__all__ = ["service"]


@on(Step)
def handle(step, ctx, work):
    def mail():
        time.sleep(0.5)
        print("mailed", step.n, flush=True)

    record(step, ctx, work)
    if stack in DJANGO:
        transaction.on_commit(mail, using=work.alias)
    else:
        ctx.on_commit(mail)
