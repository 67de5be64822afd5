"""Where the example finds its servers."""

import os

from sqlalchemy import create_engine

BROKER_URL = os.environ.get("BROKER_URL") or None
CARRIER_URL = os.environ.get("CARRIER_URL", "http://127.0.0.1:8017")
NAMESPACE = os.environ.get("DEMO_NAMESPACE", "delivery")

# hide_parameters keeps addresses out of SQLAlchemy's own errors and logs.
engine = create_engine(os.environ.get("DATABASE_URL") or "sqlite:///labels.db", hide_parameters=True)
