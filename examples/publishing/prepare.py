"""Creates the databases, tables and queues that are missing: python -m examples.publishing.prepare"""

from sqlalchemy import create_engine, make_url, text

from . import audit, catalog, editorial
from .settings import DATABASE_URL, FOLDER


def create_database(server_url: str, name: str) -> None:
    url = make_url(server_url).set(drivername="postgresql+psycopg")
    server = create_engine(url, isolation_level="AUTOCOMMIT", connect_args={"connect_timeout": 10})
    with server.connect() as connection:
        if not connection.scalar(text("SELECT 1 FROM pg_database WHERE datname = :name"), {"name": name}):
            connection.exec_driver_sql(f"CREATE DATABASE {server.dialect.identifier_preparer.quote(name)}")
    server.dispose()


def prepare() -> None:
    FOLDER.mkdir(exist_ok=True)
    for part in (editorial, catalog, audit):
        if DATABASE_URL:
            create_database(DATABASE_URL, part.engine.url.database)
        part.service.setup()
        part.Base.metadata.create_all(part.engine)


if __name__ == "__main__":
    prepare()
