"""The contract, and the tables of `benchmarks.tally` for SQLAlchemy's ORM."""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from benchmarks.job import TYPE
from dostavka import Event


class OrderChanged(Event, type=TYPE, key="key"):
    key: str
    number: int
    note: str


class Base(DeclarativeBase):
    pass


class Change(Base):
    __tablename__ = "changes"
    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str]
    number: Mapped[int]


class Tally(Base):
    __tablename__ = "tally"
    key: Mapped[str] = mapped_column(primary_key=True)
    seen: Mapped[int]
    first_number: Mapped[int]
    last_number: Mapped[int]
    total: Mapped[int]
    disorder: Mapped[int]
