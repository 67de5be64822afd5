"""Typed values as JSON that reads back the same, or a clear error."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from dostavka.contracts import Message, spec_of
from dostavka.contracts.writer import is_same
from dostavka.errors import ConfigurationError, DostavkaError

S = TypeVar("S")


class StateError(DostavkaError):
    """A value cannot be stored unchanged, or what is stored no longer fits its model.

    The message's changes are undone and it is retried. It then becomes a dead letter, which holds only its
    own key. Correct the value or give the step an `upgrade=` function, and replay it.
    """


class Codec(Generic[S]):
    """Writes values of one type as JSON, and reads them back."""

    def __init__(self, model: type[S], upgrade: Callable[[Any], object] | None = None) -> None:
        self.model = model
        self.name = getattr(model, "__name__", str(model))
        self._upgrade = upgrade
        try:
            adapter = TypeAdapter(model)
        except PydanticUserError:
            raise ConfigurationError(
                f"{self.name} cannot be stored as JSON; use a pydantic model, a dataclass or a type such as int"
            ) from None
        self._validator, self._serializer = adapter.validator, adapter.serializer

    def dump(self, value: S) -> str:
        """The value as JSON.

        It is read back and compared at once. So a value that JSON would change or spoil fails the message
        that made it, and the key's next message never sees it.
        """
        try:
            text = self._write(value)
            copy = self._read(text)
        except ValidationError as error:
            raise StateError(
                f"this {self.name} could not be read back ({_causes(error)}); correct it"
            ) from None
        except PydanticSerializationError:
            raise StateError(
                f"a {type(value).__name__} cannot be stored as {self.name}; give it values of the declared types"
            ) from None
        if not is_same(value, copy):
            raise StateError(
                f"{self._changed_part(value, copy)} would be read back as a different value; declare the types"
                " inside it, as in dict[int, datetime], and store no infinity, NaN, secret or subclass"
            )
        return text

    def _changed_part(self, value: object, copy: object) -> str:
        """Names a model's field. A dict's keys are the user's data, so they stay out of the error."""
        if isinstance(copy, BaseModel) and type(value) is type(copy):
            for field in type(copy).model_fields:
                if not is_same(getattr(value, field), getattr(copy, field)):
                    return f"{self.name}.{field}"
        return f"this {self.name}"

    def load(self, text: str) -> S:
        """The value that `dump` wrote. If the model has changed since, the upgrade function converts it."""
        try:
            return self._read(text)
        except ValidationError as error:
            if self._upgrade is None:
                raise StateError(
                    f"what is stored no longer fits {self.name} ({_causes(error)});"
                    " give the step an upgrade= function, then replay the dead letters"
                ) from None
        try:
            return self._read(to_json(self._upgrade(from_json(text)), round_trip=True).decode())
        except ValidationError as error:
            raise StateError(
                f"what upgrade= returned does not fit {self.name} ({_causes(error)}); correct the function"
            ) from None

    def _write(self, value: S) -> str:
        return self._serializer.to_json(value, by_alias=True, round_trip=True, warnings="error").decode()

    def _read(self, text: str) -> S:
        # A field that the model has lost is an error too: ignoring it would erase it at the next save.
        value: S = self._validator.validate_json(text, extra="forbid", by_name=True)
        return value


class ForwardCodec:
    """Writes the values that `key_by` forwards to their new key, which may be of several types."""

    def __init__(self, types: Iterable[type]) -> None:
        self._names = {kind: _name(kind) for kind in types}
        self._codecs: dict[str, Codec[Any]] = {name: Codec(kind) for kind, name in self._names.items()}
        if len(self._codecs) < len(self._names):
            raise ConfigurationError("two of the types that key_by carries have one name; rename one")

    def pack(self, value: object) -> tuple[str, str]:
        """The name of the value's type, which is empty for plain JSON, and the value as JSON."""
        if (name := self._names.get(type(value))) is not None:
            return name, self._codecs[name].dump(value)
        text = to_json(value, serialize_unknown=True).decode()
        if from_json(text) != value:
            kind = type(value).__name__
            raise StateError(
                f"key_by cannot carry this {kind} as plain JSON; make it a model and name it in carries=[...]"
            )
        return "", text

    def unpack(self, name: str, text: str) -> Any:
        """The value that `pack` wrote, perhaps in an earlier version of the processor."""
        if name and name not in self._codecs:
            raise StateError(f"a {name} is on its way to a new key; keep it in key_by's carries=[...]")
        return self._codecs[name].load(text) if name else from_json(text)


def _name(kind: type) -> str:
    """A contract goes by its type and version, so that renaming its class strands nothing on the way."""
    is_contract = issubclass(kind, Message) and kind.__dostavka_spec__ is not None
    return str(spec_of(kind)) if is_contract else kind.__name__


def _causes(error: ValidationError) -> str:
    """Names fields and quotes no values."""
    found = error.errors(include_input=False, include_url=False)[:5]
    return "; ".join(f"{'.'.join(map(str, one['loc'])) or 'the value'}: {one['type']}" for one in found)
