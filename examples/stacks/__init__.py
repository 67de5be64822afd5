"""A FastAPI shop on PostgreSQL and a Django billing service on MariaDB, with one contracts module."""
