"""How a form names exactly the dead letters that its page showed."""

import re
from collections import defaultdict
from collections.abc import Iterable

from starlette.exceptions import HTTPException

from dostavka import operations
from dostavka.console.request import PageRequest
from dostavka.operations import DeadGroup, DeadLetter

# The group, one letter's number or none for all, the latest failure shown, the fingerprint, the service.
_PICK = re.compile(r"([0-9a-f]{12}):([0-9]{0,20}):([0-9]{1,12}\.[0-9]{6}):([0-9a-f]{1,64}):(.+)")


def pick(shown: DeadLetter | DeadGroup) -> str:
    if isinstance(shown, DeadGroup):
        service, seq, until = shown.first.service, "", shown.last_failed_at
    else:
        service, seq, until = shown.service, str(shown.seq), shown.failed_at
    return f"{shown.group}:{seq}:{until.timestamp():.6f}:{shown.fingerprint:x}:{service}"


def picked(request: PageRequest, picks: Iterable[str]) -> list[DeadLetter]:
    """Letters that died after the page was drawn are left out. If those it showed have changed, none is taken."""
    groups: dict[str, dict[str, list[DeadLetter]]] = {}
    chosen: list[DeadLetter] = []
    for text in dict.fromkeys(picks):
        if not (found := _PICK.fullmatch(text)):
            raise HTTPException(400, "The selection cannot be read. Reload the list and select again.")
        group, seq, until, fingerprint, name = found.groups()
        if name not in groups:
            groups[name] = defaultdict(list)
            for letter in operations.dead_letters(request.service(name)):
                groups[name][letter.group].append(letter)
        letters = [
            letter
            for letter in groups[name][group]
            if seq in ("", str(letter.seq)) and round(letter.failed_at.timestamp(), 6) <= float(until)
        ]
        if sum(letter.fingerprint for letter in letters) != int(fingerprint, 16):
            raise HTTPException(
                409,
                "Some of these dead letters have been replayed or discarded since the page showed them,"
                " so nothing was changed. Look at the list again.",
            )
        chosen += letters
    if not chosen:
        raise HTTPException(400, "No dead letter was selected. Tick at least one.")
    return list(dict.fromkeys(chosen))
