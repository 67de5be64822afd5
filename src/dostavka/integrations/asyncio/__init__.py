"""SQLAlchemy's asyncio extension. The engine stays blocking code, run in a greenlet."""
