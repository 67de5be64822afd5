"""Awaits from blocking code that runs in one of SQLAlchemy's greenlets, as async drivers are called here."""

import sqlalchemy.util

# SQLAlchemy 2.1 has renamed it, and deprecates the old name from 2.2.
await_ = sqlalchemy.util.await_ if hasattr(sqlalchemy.util, "await_") else sqlalchemy.util.await_only
