"""Where the services keep their data: SQLite files, unless DATABASE_URL names a PostgreSQL server."""

import os
import re
from pathlib import Path

from sqlalchemy import Engine, create_engine, make_url

DATABASE_URL = os.environ.get("DATABASE_URL") or None
BROKER_URL = os.environ.get("BROKER_URL") or None
NAMESPACE = os.environ.get("DEMO_NAMESPACE", "delivery")
FOLDER = Path(os.environ.get("DEMO_FOLDER", ".demo"))

if DATABASE_URL and not re.match(r"postgres(ql)?(\+\w+)?://", DATABASE_URL):
    raise SystemExit(
        "Set DATABASE_URL to postgresql://user:password@host/postgres, or unset it to use SQLite."
    )


def engine_of(service: str) -> Engine:
    """With a broker each service has a database of its own. Without one they talk through a shared one."""
    name = f"demo_{NAMESPACE}_{service if BROKER_URL else 'shared'}"
    if DATABASE_URL:
        return create_engine(make_url(DATABASE_URL).set(drivername="postgresql+psycopg", database=name))
    return create_engine(f"sqlite:///{FOLDER / name}.db", connect_args={"timeout": 30})
