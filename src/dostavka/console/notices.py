"""What a page says about the form that led to it.

Every form ends in a redirect, so that Back and reload never send it again. Its outcome travels in the new
address as counts. A link can therefore choose among these sentences, but cannot add words of its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

from dostavka.console.formats import plural


class Notice(NamedTuple):
    """A sentence at the top of a page, with its colour: good, warn or bad."""

    tone: str
    text: str


# What a repair has done: its verb, and what it counts.
_REPAIRS = {
    "replayed": ("Replayed", "dead letter"),
    "discarded": ("Discarded", "dead letter"),
    "retried": ("Retried", "message"),
    "discarded_retrying": ("Discarded", "retrying message"),
}
_OTHERS = {
    "unreadable": Notice("warn", "Kept {letters} that the service's code still cannot read."),
    "gone": Notice("good", "An earlier request had already replayed or discarded {letters}."),
    "not_retrying": Notice("warn", "Left {messages} that had stopped retrying meanwhile."),
    "due": Notice("good", "The next attempt of {messages} was due already."),
    "unselected": Notice("warn", "Nothing was selected. Tick at least one row."),
    "failed": Notice(
        "bad", "The database failed, so the change may not have been made. Check, and try again."
    ),
    "paused": Notice("good", "Paused. Handlers that are running may finish, and messages still arrive."),
    "ran": Notice("good", "The schedule's message is written. Its relay sends it."),
    "resumed": Notice("good", "Resumed."),
    "renamed": Notice("good", "Everything has been moved to the new name."),
    "handled_twice": Notice("warn", "Both names had handled {messages} before the move."),
    "retired": Notice("good", "The subscription has been retired."),
    "retired_messages": Notice("warn", "Deleted {messages} that it had not handled."),
    "cleaned_up": Notice("good", "It had been moved or retired already, or is in use again."),
    "unfinished": Notice("bad", "The clean-up was not finished, and the log says why. It is safe to repeat."),
}
SIGN_IN_PROBLEMS = {
    "token": "That is not this console's token.",
    "name": "Give your name, in at most 100 characters. Changes are logged under it.",
    "expired": "Your session had ended, so nothing was changed. Sign in, and try again.",
}
PARAMETERS = {*_REPAIRS, *_OTHERS, "of", "uncertain", "already", "signin"}


def of_query(query: Mapping[str, str]) -> list[Notice]:
    """The notices that an address asks for."""
    counts = {name: int(query[name][:12]) for name in PARAMETERS if query.get(name, "")[:12].isdecimal()}
    notices = [_of_repair(name, counts) for name in _REPAIRS if name in counts]
    for name, (tone, text) in _OTHERS.items():
        if count := counts.get(name):
            notices.append(
                Notice(
                    tone, text.format(letters=plural(count, "dead letter"), messages=plural(count, "message"))
                )
            )
    return notices


def _of_repair(name: str, counts: dict[str, int]) -> Notice:
    verb, noun = _REPAIRS[name]
    if "of" in counts:
        text = f"{verb} {counts[name]:,} of {plural(counts['of'], noun)}, and then the database failed."
        if uncertain := counts.get("uncertain"):
            text += f" Another {uncertain:,} may or may not have been {verb.lower()}."
        return Notice("bad", f"{text} The rest are as they were; select them again once it is back.")
    text = f"{verb} {plural(counts[name], noun)}."
    if "already" in counts:
        text += " An earlier request did it, and this one had nothing left to do."
    return Notice("good", text)
