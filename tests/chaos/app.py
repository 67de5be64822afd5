"""The application under test. Each process builds one of its two services, from the environment."""

import contextlib
import json
import os
import time

from dostavka import Event, Retry, Service
from tests.chaos import sabotage
from tests.stacks import STACKS

SETTINGS = json.loads(os.environ["CHAOS_SETTINGS"])
STACK = next(stack for stack in STACKS if stack.name == SETTINGS["stack"])
RETRY = Retry(delay=0.05)


class Credited(Event, type="account.credited", key="account"):
    account: str
    token: str
    part: int
    mood: str


class Debited(Event, type="account.debited", key="account"):
    account: str
    token: str
    part: int
    mood: str


class Noted(Event, type="account.noted", key="account"):
    """Only one of the consumer's two releases handles it. It shares its keys with the others."""

    account: str
    token: str


def keep_note(event, ctx, work):
    work.execute("INSERT INTO kept_notes (token) VALUES (:token)", token=event.token)


def apply(event, ctx, work):
    work.execute(
        "INSERT INTO effects (account, token, part) VALUES (:account, :token, :part)",
        account=event.account,
        token=event.token,
        part=event.part,
    )
    if event.mood == "slow":
        time.sleep(0.15)  # long enough for the rest of its group to be given to another worker
    if event.mood == "flaky" and ctx.attempt == 1:
        raise RuntimeError("fails once, after its write")


def apply_all(events, ctx, work):
    for event, own in zip(events, ctx.each, strict=True):
        apply(event, own, work)


if SETTINGS["sabotage"]:
    sabotage.REMOVALS[SETTINGS["sabotage"]]()

_for_life = contextlib.ExitStack()
service = Service(
    SETTINGS["service"],
    database=_for_life.enter_context(STACK.database(SETTINGS["database"])),
    broker=SETTINGS["broker"],
    namespace=SETTINGS["namespace"],
)
if service.name == "consumer":
    service.on(Credited, retry=RETRY)(STACK.handler(apply))
    if SETTINGS["batch"]:
        service.on_batch(Debited, retry=RETRY)(STACK.handler(apply_all))
    else:
        service.on(Debited, retry=RETRY)(STACK.handler(apply))
    if SETTINGS["handles_notes"]:
        service.on(Noted, retry=RETRY)(STACK.handler(keep_note))
