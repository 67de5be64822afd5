"""A stateful processor: it keeps each key's tally as state, and upserts it into the table as well."""

from pydantic import BaseModel
from sqlalchemy import BigInteger, Column, MetaData, Table, Text

from benchmarks import tally
from dostavka import Service
from dostavka.processors import Keyed, Upsert, source

from .common import OrderChanged, fill, job, relay, run, sender, shared

__all__ = ["consumer", "fill", "prepare", "relay"]


class Tally(BaseModel):
    key: str
    seen: int = 0
    first_number: int
    last_number: int = 0
    total: int = 0
    disorder: int = 0


def count(event: OrderChanged, ctx: Keyed[Tally]):
    ctx.state = ctx.state or Tally(key=event.key, first_number=event.number)
    tally.count(ctx.state, event.number)
    yield ctx.state


numbers = (Column(name, BigInteger) for name in Tally.model_fields if name != "key")
table = Table("tally", MetaData(), Column("key", Text, primary_key=True), *numbers)
receiver = Service("consumer", database=job.consumer_url, **shared)
source("consumer", OrderChanged).stateful(Tally, count).to(Upsert(table)).attach(receiver)


def prepare():
    sender.setup()
    receiver.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")
