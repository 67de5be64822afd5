"""Books the carrier for each label. Run as many as you like: dostavka run examples.labels.pickups:service"""

import json
from http import HTTPStatus
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from dostavka import Context, Limit, RetryAfter, Service

from .contracts import LabelCalculated
from .settings import BROKER_URL, CARRIER_URL, NAMESPACE, engine

service = Service("pickups", database=engine, broker=BROKER_URL, namespace=NAMESPACE)

# A little under the carrier's ten a second, since calls do not arrive as evenly as they start.
CARRIER = Limit(rate=8, running=4, name="carrier")


class Base(DeclarativeBase):
    pass


class Pickup(Base):
    __tablename__ = "pickups"

    tracking_code: Mapped[str] = mapped_column(primary_key=True)
    parcel_id: Mapped[str]


@service.on(LabelCalculated, limit=CARRIER)
def book(label: LabelCalculated, ctx: Context) -> None:
    # If the write below fails, the next attempt gets the stored code and does not call the carrier again.
    tracking_code = ctx.step("book", lambda key: call_carrier(label.parcel_id, key))
    ctx.session.add(Pickup(tracking_code=tracking_code, parcel_id=label.parcel_id))


def call_carrier(parcel_id: str, idempotency_key: str) -> str:
    body = json.dumps({"parcel_id": parcel_id}).encode()
    headers = {"Content-Type": "application/json", "Idempotency-Key": idempotency_key}
    try:
        with urlopen(Request(f"{CARRIER_URL}/pickups", body, headers), timeout=10) as response:
            return str(json.load(response)["tracking_code"])
    except HTTPError as error:
        if error.code != HTTPStatus.TOO_MANY_REQUESTS:
            raise
        # Something else has used up the quota, so every process waits.
        raise RetryAfter(float(error.headers["Retry-After"]), pause_limit=True) from None
