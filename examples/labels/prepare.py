"""Create the tables, the queues and two parcels: python -m examples.labels.prepare"""

from sqlalchemy.orm import Session

from . import shop, worker
from .settings import engine

for app in (shop, worker):
    app.Base.metadata.create_all(engine)
    app.service.setup()

with Session(engine) as session, session.begin():
    session.merge(worker.Parcel(id="P17", address="12 Quince Lane, Exampleton", grams=1200))
    session.merge(worker.Parcel(id="P18", address="7 Quince Lane, Exampleton", grams=45_000))
