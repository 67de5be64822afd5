"""The events, in the JSON shape that the editorial system has always used."""

from dostavka import Envelope, Event

EDITORIAL = Envelope(
    source="editorial",
    id="eventId",
    id_format="uuid",
    type="type",
    version="schemaVersion",
    time="occurredAt",
    utc="+00:00",
    fields={"article_id": "articleId", "revision": "revision"},
    data="payload",
)


class Material(Event, key="article_id", envelope=EDITORIAL):
    article_id: str
    revision: int
    title: str
    url: str


class MaterialPublished(Material, type="material.published"):
    pass


class MaterialWithdrawn(Material, type="material.withdrawn"):
    pass
