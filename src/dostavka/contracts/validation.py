"""From JSON to a contract's instance, with errors that name fields and never quote their values."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import ErrorDetails, ValidationError, from_json, to_json

from dostavka.contracts.coercions import first_coercion
from dostavka.contracts.message import Message, Spec
from dostavka.contracts.schema import data_schema, subschemas
from dostavka.contracts.times import respell
from dostavka.errors import ContractError, UnknownContract

BOM = b"\xef\xbb\xbf"
_SHOWN = 5
_QUOTING_ERRORS = {"value_error", "assertion_error", "union_tag_invalid"}
# After a "before" validator pydantic holds Python values, and strict mode then refuses JSON's only
# spelling of these types.
_SPELT_AS_TEXT = {
    "datetime_type",
    "date_type",
    "time_type",
    "time_delta_type",
    "bytes_type",
    "is_instance_of",
}
_SPELT_AS_OTHER = {
    "tuple_type": list,
    "set_type": list,
    "frozen_set_type": list,
    "dataclass_exact_type": dict,
}


def parse(body: bytes, what: str = "the body") -> Any:
    """Parse JSON, with or without a byte order mark. `what` names the text in the `ContractError`."""
    try:
        # Values are mostly ids and times that never repeat, so caching them too would only cost time.
        return from_json(body.removeprefix(BOM), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error)
    if not body.removeprefix(BOM).strip():
        raise ContractError(f"{what} is empty; send a JSON object")
    if cause.startswith("recursion limit"):
        raise ContractError(f"{what} is nested too deeply; the limit is 200 levels")
    try:
        body.decode()
    except UnicodeDecodeError as error:
        raise ContractError(f"{what} is not UTF-8 (at byte {error.start}); send JSON in UTF-8") from None
    raise ContractError(f"{what} is not valid JSON: {cause}")


def validate(cls: type[Message], spec: Spec, data: Any, text: bytes | None = None) -> Message:
    """Read parsed JSON under JSON's strict rules. Foreign timestamps in `data` are respelt in place.

    Pydantic applies those rules only to text. `text` is where `data` was probably parsed from, which saves
    writing it again. If it is refused, `data` decides.
    """
    extra = cls.model_config["extra"]
    strict = True
    while True:
        try:
            message: Message = cls.__pydantic_validator__.validate_json(
                text or to_json(data), strict=strict, extra=extra
            )
            break
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False)
        except Exception as error:
            raise ContractError(f"{spec}: its validator raised {describe(error, data)}") from None
        if text:
            text = None
            continue
        # .NET, Java and Go spell times in ways that pydantic does not read. Respell them all, and try again.
        if sum(_respell_time(data, problem) for problem in problems):
            continue
        # Lax mode gets one try, and only if strict mode's sole objections were to JSON's own spellings.
        if not strict or not all(map(_is_only_spelling, problems)):
            raise _explain(cls, spec, problems)
        strict = False
    if coercion := first_coercion(message, data):
        raise ContractError(f"{spec} is invalid: {coercion}")
    return message


def unknown_fields(spec: Spec, places: Sequence[str]) -> UnknownContract:
    names = ", ".join(quoted(place) for place in places[:_SHOWN]) + (", ..." if len(places) > _SHOWN else "")
    return UnknownContract(
        f"{spec} has unknown field{'s' * (len(places) > 1)} {names}; deploy a contract that has "
        f'{"them" if len(places) > 1 else "it"}, or declare unknown_fields="ignore"'
    )


def quoted(name: str) -> str:
    """A sender's name for something, cut short and with control characters escaped."""
    return repr(name[:200])


def describe(error: Exception, data: Any) -> str:
    """An exception from the user's code, less any of the message's values that it quotes."""
    if isinstance(error, ValidationError):
        found = error.errors(include_url=False)[:_SHOWN]
        text = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {_cause(problem)}" for problem in found)
    else:
        text = str(error)
    return f"{type(error).__name__}: {_scrub(text, data)}"


def _values(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list | tuple | set | frozenset):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _values(value)
    elif data is not None and data != "":
        yield str(data)
        yield repr(data).strip("'\"")


def _scrub(text: str, data: Any) -> str:
    """An error's text without the message's values, which may be personal data and must stay out of logs."""
    if len(text) > 2000:
        return "(a long text, left out)"
    folded = text.lower()
    for value in sorted({value for value in _values(data) if value.lower() in folded}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "<value>", text, flags=re.IGNORECASE)
    return text[:300].encode("utf-8", "replace").decode().replace("\0", " ")


def _cause(problem: ErrorDetails) -> str:
    kind, text = problem["type"], problem["msg"]
    if kind == "uuid_parsing":
        return "Input should be a valid UUID"
    if kind in _QUOTING_ERRORS or not text.startswith(("Input should", "Field required", "String should")):
        return _scrub(text, problem["input"])
    return text


def _is_only_spelling(problem: ErrorDetails) -> bool:
    """Whether strict mode has refused the only form that JSON has for a type, such as a list for a tuple."""
    kind = problem["type"]
    return isinstance(problem["input"], str if kind in _SPELT_AS_TEXT else _SPELT_AS_OTHER.get(kind, ()))


def _respell_time(data: Any, problem: ErrorDetails) -> bool:
    """If pydantic has refused another platform's timestamp, put its RFC 3339 form in `data` and return True."""
    text = problem["input"]
    if not problem["type"].startswith("datetime_") or not isinstance(text, str):
        return False
    spelling = respell(text)
    if spelling is None or spelling == text:
        return False
    node = data
    for step in problem["loc"]:
        try:
            child = node[step]
        except (LookupError, TypeError):
            continue  # the name of a union's branch
        if child == text:
            node[step] = spelling
            return True
        node = child
    return False


@lru_cache(maxsize=256)
def _declared_names(cls: type[Message]) -> frozenset[str]:
    return frozenset(name for node in subschemas(data_schema(cls)) for name in node.get("properties", ()))


def _explain(cls: type[Message], spec: Spec, problems: list[ErrorDetails]) -> ContractError:
    """Pydantic's errors as one of ours. Unknown fields come first, since a newer deploy may know them."""

    def place(location: Sequence[int | str]) -> list[str]:
        # Any other step is a union's branch, or a mapping's key, which is the sender's data.
        steps = [str(s) if isinstance(s, int) or s in _declared_names(cls) else "*" for s in location]
        if steps and spec.layout:
            steps[:1] = spec.layout.fields.get(steps[0], steps[:1])
        return steps

    extras = [p["loc"] for p in problems if p["type"] in ("extra_forbidden", "unexpected_keyword_argument")]
    if extras:
        return unknown_fields(spec, [".".join([*place(at[:-1]), str(at[-1])]) for at in extras[: _SHOWN + 1]])
    causes = [f"{'.'.join(place(p['loc'])) or 'data'}: {_cause(p)}" for p in problems[:_SHOWN]]
    more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
    return ContractError(f"{spec} is invalid: {'; '.join(causes)}{more}")
