"""Tells which rows belong to the person whom `forget` erases, and which only look as if they might."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pydantic_core import from_json

from dostavka.contracts import spec_of, stored_key
from dostavka.contracts.keys import as_attribute
from dostavka.declarations.declaration import Declaration
from dostavka.store import erasure
from dostavka.store.erasure import FoundRow, PersonalTable
from dostavka.store.processors import INTERNAL_KEY_SPACE
from dostavka.store.records import SEPARATOR, split_key
from dostavka.store.sql import Sql

# In a value that a processor sends on to a new key, the key that it came from.
_ORIGIN = re.compile(r'"origin":("(?:[^"\\]|\\.)*")')


@dataclass(frozen=True)
class Match:
    """A row that has the person's key as its own, or else mentions the key in some columns."""

    row: FoundRow
    is_own: bool
    mentions: frozenset[str] = frozenset()


class Person:
    """One key, and the ways in which it can be written in the tables.

    Attributes:
        searches_text: Whether rows of other keys count if they mention this one.
        key_spaces_seen: The key spaces in which the searches so far have matched the key.
    """

    def __init__(
        self,
        key: str,
        services: Sequence[Declaration],
        key_spaces: Collection[str | None] | None,
        key_only: bool,
    ) -> None:
        self.key = key
        self.searches_text = erasure.is_distinctive(key) and not key_only
        self.key_spaces_seen: set[str | None] = set()
        self._key_spaces = key_spaces
        # A long key is stored as a digest that includes its key space, so each known space is tried.
        spaces = [None, *(key_spaces or ()), *_declared_key_spaces(services)]
        self._stored_keys = {stored_key(key, space): space for space in spaces}
        in_json = [json.dumps(key, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)]
        self._spellings = list(dict.fromkeys([key, *in_json, repr(key)[1:-1], as_attribute(key)]))
        # Whole words only: ann@example.com is no part of jo.ann@example.com or ann@example.com.au.
        # An escape such as \n ends in a letter, and yet starts no word.
        start = r"(?:(?<![\w@])(?<!\w[.+-])|(?<=\\[nrt]))"
        self._mention = re.compile(
            rf"{start}(?:{'|'.join(map(re.escape, self._spellings))})(?![\w@]|[.+-]\w)"
        )
        # A processor's message to itself is keyed by the key and its space, the processor and the stage.
        self._lane = re.compile(rf"{re.escape(as_attribute(key))}(?:\\x1f(.+))? \S+ \d+")

    def find(self, sql: Sql, table: PersonalTable, owner: str) -> list[Match]:
        """The person's rows among those of a service or a subscription."""
        has_keys = "message_key" in table.columns
        keys = list(self._stored_keys) if has_keys else []
        if self.searches_text or table is erasure.LATE:
            rows = erasure.search(sql, table, owner, keys, self._spellings)
        else:
            # Processors pass keys around inside their own messages, where even a short one is unmistakable.
            texts = self._spellings if has_keys else []
            rows = erasure.search(sql, table, owner, keys, texts, SEPARATOR + INTERNAL_KEY_SPACE)
        matches = (self._match(sql, table, row) for row in rows)
        return [match for match in matches if match.is_own or match.mentions]

    def own_message_ids(self, sql: Sql, table: PersonalTable, owner: str) -> set[str]:
        """The ids of a table's messages that have the person's key."""
        rows = erasure.search(sql, table, owner, list(self._stored_keys), [])
        return {row["id"] for row in rows if self._is_own_key(row["message_key"])}

    def _match(self, sql: Sql, table: PersonalTable, row: FoundRow) -> Match:
        stored = row.get("message_key")
        if stored is not None and self._is_own_key(stored):
            return Match(row, is_own=True)
        contents = erasure.contents(sql, table, row)
        if table is erasure.LATE and contents and from_json(contents["record"])["key"] == self.key:
            return Match(row, is_own=True)
        origin = (
            _ORIGIN.search(contents.get("body", "")) if split_key(stored)[1] == INTERNAL_KEY_SPACE else None
        )
        if origin and self._is_own_key(from_json(origin[1])):
            return Match(row, is_own=False, mentions=frozenset(["body"]))
        mentions = [column for column, text in contents.items() if self.is_mentioned_in(text)]
        return Match(row, is_own=False, mentions=frozenset(mentions))

    def is_mentioned_in(self, text: str) -> bool:
        """Whether a text has the key in it as a whole word, if texts are searched at all."""
        return self.searches_text and self._mention.search(text) is not None

    def _is_own_key(self, stored: str) -> bool:
        value, space = split_key(stored)
        if stored in self._stored_keys:
            space = self._stored_keys[stored]
        elif space == INTERNAL_KEY_SPACE and (lane := self._lane.fullmatch(value or "")):
            space = lane[1]
        elif value != self.key:
            return False
        if self._key_spaces is not None and space not in self._key_spaces:
            return False
        self.key_spaces_seen.add(space)
        return True


def _declared_key_spaces(services: Sequence[Declaration]) -> Iterator[str | None]:
    for service in services:
        yield from (spec_of(contract).key_space for contract in service.publishes)
        yield from (spec.key_space for subscription in service.handled for spec in subscription.reader.specs)
