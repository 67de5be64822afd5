"""The editorial API owns articles: uvicorn examples.publishing.editorial:app"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated
from uuid import UUID

from fastapi import FastAPI, HTTPException, Path
from pydantic import BaseModel, StringConstraints
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.orm.exc import StaleDataError

from dostavka import RecordsEvents, Service, operations

from . import catalog
from .contracts import Material, MaterialPublished, MaterialWithdrawn
from .settings import BROKER_URL, NAMESPACE, engine_of

engine = engine_of("editorial")
service = Service(
    "editorial",
    database=engine,
    broker=BROKER_URL,
    namespace=NAMESPACE,
    publishes=[MaterialPublished, MaterialWithdrawn],
)


class Base(DeclarativeBase):
    pass


class Article(RecordsEvents, Base):
    __tablename__ = "articles"
    __service__ = service

    id: Mapped[str] = mapped_column(primary_key=True)
    revision: Mapped[int] = mapped_column()
    published: Mapped[bool]
    title: Mapped[str]
    url: Mapped[str]

    # Of two editors who start from one revision, only the first can save.
    __mapper_args__ = {"version_id_col": revision, "version_id_generator": False}

    def publish(self, title: str, url: str) -> str:
        self.published, self.title, self.url = True, title, url
        return self._revise(MaterialPublished)

    def withdraw(self) -> str:
        self.published = False
        return self._revise(MaterialWithdrawn)

    def _revise(self, event: type[Material]) -> str:
        self.revision += 1
        return self.record(event(article_id=self.id, revision=self.revision, title=self.title, url=self.url))


ArticleId = Annotated[str, Path(pattern=r"^[\w.-]{1,100}$")]
Line = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500, pattern=r"^\P{Cc}*$")
]


class Change(BaseModel):
    revision: int
    """The revision that the editor last saw: 0 for a new article."""


class Publication(Change):
    title: Line
    url: Line


class Accepted(BaseModel):
    """The change and its event are saved. Other services may not have seen it yet."""

    status: str = "accepted"
    event_id: str
    revision: int


app = FastAPI(title="Editorial", lifespan=service.lifespan)  # the relay runs in this process


@contextmanager
def editing(article_id: str, revision: int) -> Iterator[Article]:
    """One transaction for the article and the events that it records."""
    try:
        with Session(engine) as session, session.begin():
            article = session.get(Article, article_id) or Article(id=article_id, revision=0)
            if article.revision != revision:
                raise HTTPException(409, f"stale revision {revision}: the article is at {article.revision}")
            yield article
            session.add(article)
    except (StaleDataError, IntegrityError):
        raise HTTPException(409, f"stale revision {revision}: someone else has just saved") from None


@app.get("/articles/{article_id}")
def read(article_id: ArticleId) -> dict[str, object]:
    with Session(engine) as session:
        if (article := session.get(Article, article_id)) is None:
            raise HTTPException(404, "no such article")
        return {name: getattr(article, name) for name in ("revision", "published", "title", "url")}


@app.post("/articles/{article_id}/publish", status_code=202)
def publish(article_id: ArticleId, change: Publication) -> Accepted:
    with editing(article_id, change.revision) as article:
        return Accepted(event_id=article.publish(change.title, change.url), revision=article.revision)


@app.post("/articles/{article_id}/withdraw", status_code=202)
def withdraw(article_id: ArticleId, change: Change) -> Accepted:
    with editing(article_id, change.revision) as article:
        if not article.published:
            raise HTTPException(409, "the article is not published")
        return Accepted(event_id=article.withdraw(), revision=article.revision)


@app.get("/events/{event_id}")
def progress(event_id: UUID) -> dict[str, bool]:
    """How far an accepted change has come. The broker's confirm does not mean that the catalog has it."""
    found = operations.trace(str(event_id), service, catalog.service, by="id").messages
    if not found:
        raise HTTPException(404, "no such event")
    return {"sent": found[0].confirmed_at is not None, "in_catalog": found[0].handled_by("catalog")}
