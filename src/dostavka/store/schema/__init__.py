"""The tables, version by version."""

from dostavka.store.schema import v1, v2

TABLES = (*v1.TABLES, *v2.TABLES)
