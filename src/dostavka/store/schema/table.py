"""A table described once, for every dialect to spell."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Index:
    name: str
    columns: str
    where: str = ""
    unique: bool = False


@dataclass(frozen=True)
class Table:
    """`columns` has one column a line: its name, its type, then any constraints.

    The types are identity, name (up to 255 bytes, compared as bytes), route (511 bytes), text, bytes,
    small, int, big and time (seconds since 1970).
    """

    name: str
    columns: str
    key: str
    indexes: tuple[Index, ...] = ()
    hot: bool = False
    survives_crash: bool = True

    def parsed_columns(self) -> Iterator[tuple[str, str, str]]:
        for line in self.columns.strip().splitlines():
            name, kind, *rest = line.split()
            yield name, kind, " ".join(rest)

    @property
    def has_identity(self) -> bool:
        return any(kind == "identity" for _, kind, _ in self.parsed_columns())

    @property
    def key_index(self) -> Index:
        """The key as an index, for databases whose identity column must be the primary key."""
        return Index("key", self.key)
