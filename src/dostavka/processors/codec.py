"""How processors store their state, and the values that they forward."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from dostavka.contracts import Message, spec_of
from dostavka.contracts.codec import ExactCodec, causes
from dostavka.errors import ConfigurationError, DostavkaError

S = TypeVar("S")


class StateError(DostavkaError):
    """A value cannot be stored unchanged, or what is stored no longer fits its model.

    The message's changes are undone and it is retried. It then becomes a dead letter, which holds only its
    own key. Correct the value or give the step an `upgrade=` function, and replay it.
    """


class Codec(ExactCodec[S]):
    """Writes a processor's state, and reads it back in a later version of the code too."""

    error = StateError
    extra = "forbid"  # ignoring a field that the model has lost would erase it at the next save

    def __init__(self, model: type[S], upgrade: Callable[[Any], object] | None = None) -> None:
        super().__init__(model)
        self._upgrade = upgrade

    def load(self, text: str) -> S:
        """The value that `dump` wrote. If the model has changed since, the upgrade function converts it."""
        try:
            return self.read(text)
        except ValidationError as error:
            if self._upgrade is None:
                raise StateError(
                    f"what is stored no longer fits {self.name} ({causes(error)});"
                    " give the step an upgrade= function, then replay the dead letters"
                ) from None
        try:
            return self.read(to_json(self._upgrade(from_json(text)), round_trip=True).decode())
        except ValidationError as error:
            raise StateError(
                f"what upgrade= returned does not fit {self.name} ({causes(error)}); correct the function"
            ) from None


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
