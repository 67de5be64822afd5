"""The library's exceptions. Every message names the cause and the fix."""

import importlib
import os
import re
import traceback
import unicodedata
from datetime import timedelta
from types import ModuleType


class DostavkaError(Exception):
    """The base of every error that the library raises on purpose."""


class ConfigurationError(DostavkaError):
    """A declaration or setting cannot work as written."""


class ContractError(DostavkaError):
    """A message does not fit its contract, or a contract is malformed."""


class UnknownContract(ContractError):
    """A type, version or field that this process does not know, but a newer one might."""


class MessageTooLarge(ContractError):
    """An encoded message is over the service's size limit."""


class TransactionError(DostavkaError):
    """A message cannot be written in the caller's transaction."""


class SchemaError(DostavkaError):
    """The library's tables are missing, or of another version."""


class DatabaseError(DostavkaError):
    """One of the library's own statements failed."""


class ConnectionLost(DatabaseError):
    """The database cannot be reached, or the connection to it ended."""


class TopologyError(DostavkaError):
    """The broker holds an exchange or queue that differs from the declaration."""


class BrokerUnavailable(DostavkaError):
    """The broker cannot be reached, or the connection to it was lost."""


class NoAnswer(DostavkaError, TimeoutError):
    """`Service.answer` has run out of time. The command may still be carried out, so ask again later."""


class MissingExtra(DostavkaError):
    """An optional dependency is not installed."""


class Reject(Exception):
    """Raised by a handler: keep this message as a dead letter at once, with no retries."""


class StepError(DostavkaError, Reject):
    """A step is misused, or its result cannot be stored or read. Catching it does not save the attempt.

    A retry would only repeat outside calls, so the message becomes a dead letter at once.
    """


class RetryAfter(Exception):
    """Raised by a handler: undo this run, and run the message again later with no attempt spent.

        if response.status_code == 429:
            raise RetryAfter(float(response.headers["Retry-After"]), pause_limit=True)

    The message's key waits with it, and in a batch every message does. It never becomes a dead letter this
    way, but its age goes on counting in `status` and in alerts. After a crash it may run again sooner.

    Args:
        seconds: How long to wait, as a number or a `timedelta`. Less than a tenth of a second counts as that.
        pause_limit: Also start nothing else under the handler's `Limit` for that long, in any process.
            With `per=` that is this tenant's limit. A handler without a limit has nothing to pause.
    """

    def __init__(self, seconds: float | timedelta, *, pause_limit: bool = False) -> None:
        given = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if isinstance(given, bool) or not isinstance(given, int | float) or not abs(given) <= _LONGEST_WAIT:
            raise ConfigurationError(
                f"RetryAfter takes a number of seconds or a timedelta, of up to a year, not {seconds!r};"
                " convert a header's text with float()"
            )
        super().__init__(seconds)
        self.seconds = max(_SHORTEST_WAIT, float(given))
        self.pause_limit = pause_limit


_SHORTEST_WAIT = 0.1
_LONGEST_WAIT = 366 * 86_400


class Superseded(Exception):
    """Within the library: another process has dealt with a message, so this transaction must not commit."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{module} cannot be imported ({error}); install it with: pip install 'dostavka[{extra}]'"
        ) from error


_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*@|(\bpassword=)[^\s&]+", re.IGNORECASE)


def clean(text: str, limit: int = 8000) -> str:
    """Text that any database can store and any log may show: no NUL, lone surrogate or URL password."""
    text = _PASSWORD.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", text[: limit * 2])
    return text[:limit].replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()


def summary(error: BaseException) -> str:
    """One line on an error. Drivers put row values on the later lines, so those stay out."""
    text = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    if isinstance(error, DostavkaError):
        text = str(error).partition("\n")[0]
    return clean(text, 1000)


# Python does not count these as printable, yet words are spelt with them: the soft hyphen, the Mongolian
# vowel separator, the zero-width space (Thai, Khmer), the non-joiner (Persian), the joiner (Indic scripts,
# emoji) and the word joiner. None of them can reorder the text around it.
_SPELLING_MARKS = "\u00ad\u180e\u200b\u200c\u200d\u2060"


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a message cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if _is_text(c) else c.encode("unicode_escape").decode() for c in text)


def _is_text(character: str) -> bool:
    is_space = character in "\n\t" or unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _SPELLING_MARKS


_LIBRARIES = os.path.dirname(__file__) + os.sep, os.path.dirname(os.__file__) + os.sep


def origin(error: BaseException) -> str:
    """An error's class and the application's line. Its text may quote the message, so only the database has it."""
    places = [
        f" at {name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (name := frame.f_code.co_filename).startswith(_LIBRARIES) and "-packages" not in name
    ]
    return type(error).__name__ + "".join(places[-1:])
