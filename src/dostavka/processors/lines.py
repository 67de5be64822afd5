"""Reads a JSON Lines file as messages, a block of lines at a time.

Decoding a few hundred lines in one go, and only then running them, is much faster than taking each line all
the way: the code of one job stays in the CPU's caches.
"""

from collections.abc import Iterator, Set
from datetime import datetime
from typing import IO, Any

from dostavka.contracts import Decoded, Envelope, Reader, foreign
from dostavka.contracts.layout import pick
from dostavka.contracts.times import parse_time
from dostavka.contracts.validation import BOM, parse
from dostavka.errors import ContractError, MessageTooLarge

BLOCK = 1 << 15
"""The most bytes that are read at once."""

Entry = tuple[int, str, Decoded | Exception]
"""A line's number, the place within a batch as an error names it, and the message or what is wrong with it."""


class Lines:
    """One file. Iterating over it gives, for each block, the messages that the reader takes and the bad lines.

    Args:
        file: Open for reading bytes.
        reader: Knows the contracts, and the size limit.
        timed_envelopes: The shapes in which to look for the time of a message of another type. None stands
            for a CloudEvent.

    Attributes:
        count: How many lines have been read so far.
        size: How many bytes have been read so far.
        others: How many messages were of types that the reader does not take.
        latest_other: The latest time that one of those states.
    """

    def __init__(self, file: IO[bytes], reader: Reader, timed_envelopes: Set[Envelope | None]) -> None:
        self._file = file
        self._reader = reader
        self._timed_envelopes = timed_envelopes
        self._longest = len(BOM) + reader.max_size + len(b"\r")
        self.count = 0
        self.size = 0
        self.others = 0
        self.latest_other: datetime | None = None

    def __iter__(self) -> Iterator[list[Entry]]:
        for lines in self._blocks():
            entries: list[Entry] = []
            for line in lines:
                self.count += 1
                if len(line) > self._longest:
                    problem = f"it is over {self._reader.max_size} bytes long; put one message on each line"
                    entries.append((self.count, "", MessageTooLarge(problem)))
                elif body := line.removeprefix(BOM).strip():
                    members = self._reader.split(body, {})
                    if members is None:
                        self._decode(body, "", entries)
                    elif not members:  # an envelope skips it
                        self.others += 1
                    else:
                        for number, (member, _) in enumerate(members, 1):
                            self._decode(member, f"event {number}: ", entries)
            yield entries

    def _blocks(self) -> Iterator[list[bytes]]:
        """The lines that each read completes. Of one that is too long, only enough is kept to tell that it is."""
        # Both return what has arrived, where `read` would wait for a slow writer to fill the block.
        read = getattr(self._file, "read1", self._file.readline)
        unfinished = bytearray()
        while block := read(BLOCK):
            self.size += len(block)
            *lines, rest = block.split(b"\n")
            if lines:
                if len(unfinished) > self._longest:
                    del lines[0]  # the end of a line that has been refused already
                else:
                    lines[0] = bytes(unfinished) + lines[0]
                unfinished.clear()
            if len(unfinished) <= self._longest:
                unfinished += rest
                if len(unfinished) > self._longest:
                    lines.append(bytes(unfinished))  # refused at once, since its end may never come
            yield lines
        if 0 < len(unfinished) <= self._longest:
            yield [bytes(unfinished)]

    def _decode(self, body: bytes, place: str, entries: list[Entry]) -> None:
        try:
            document = parse(body, "it")
        except ContractError as error:
            entries.append((self.count, place, _as_line_error(error)))
            return
        try:
            if (decoded := self._reader.decode_line(document, body)) is not None:
                entries.append((self.count, place, decoded))
                return
            # A broker would not have delivered it. Still, it shows how far the file's time goes.
            self.others += 1
            for envelope in self._timed_envelopes:
                time = _stated_time(envelope, document)
                if time is not None and (self.latest_other is None or time > self.latest_other):
                    self.latest_other = time
        except Exception as error:
            entries.append((self.count, place, error))


def _stated_time(envelope: Envelope | None, document: Any) -> datetime | None:
    try:
        if envelope is None:
            return parse_time(pick(document, ("time",)), "time")
        return foreign.time_of(envelope, foreign.Received(document, {}, {}))
    except ContractError:
        return None


def _as_line_error(error: ContractError) -> ContractError:
    """The parser's error, as it applies to one line of a file."""
    cause = str(error).replace("at line 1 column", "at column")
    return ContractError(cause if ";" in cause else f"{cause}; put one JSON object on each line")
