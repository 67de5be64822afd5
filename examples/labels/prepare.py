"""Create the tables, the queues and two parcels: python -m examples.labels.prepare"""

from sqlalchemy.orm import Session

from . import pickups, shop, worker
from .settings import engine

worker.Base.metadata.create_all(engine)
worker.service.setup()
shop.service.setup()
pickups.Base.metadata.create_all(engine)
pickups.service.setup()

with Session(engine) as session, session.begin():
    session.merge(worker.Parcel(id="P17", address="12 Quince Lane, Exampleton", grams=1200))
    session.merge(worker.Parcel(id="P18", address="7 Quince Lane, Exampleton", grams=45_000))
