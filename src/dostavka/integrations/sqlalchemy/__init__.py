"""SQLAlchemy: the database port on an engine, and the save hook."""
