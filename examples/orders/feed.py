"""Sets the orders service up, then plays the shop: python -m examples.orders.feed [FILE]"""

import json
import sys

from sqlalchemy import create_engine

from examples.orders import app

CONTRACTS: dict[str, type[app.OrderEvent]] = {
    "order_packed": app.OrderPacked,
    "substitution_offered": app.SubstitutionOffered,
    "substitution_accepted": app.SubstitutionAccepted,
    "substitution_rejected": app.SubstitutionRejected,
}


def main(paths: list[str]) -> None:
    engine = create_engine(app.DATABASE_URL)
    app.metadata.create_all(engine)
    app.service.setup()
    for path in paths:
        with open(path, encoding="utf-8-sig") as file, engine.begin() as connection:
            for line in filter(str.strip, file):
                fields = json.loads(line)
                if contract := CONTRACTS.get(fields.pop("event_type")):
                    data = fields.pop("data")
                    app.service.publish(connection, contract(**fields, **data))
    engine.dispose()


if __name__ == "__main__":
    main(sys.argv[1:])
