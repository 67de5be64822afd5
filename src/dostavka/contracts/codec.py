"""Typed values as JSON that reads back the same, or a clear error."""

from typing import ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError

from dostavka.contracts.writer import is_same
from dostavka.errors import ConfigurationError, ContractError, DostavkaError

S = TypeVar("S")


class ExactCodec(Generic[S]):
    """Writes values of one type as JSON, and reads them back."""

    error: ClassVar[type[DostavkaError]] = ContractError
    """What `dump` raises."""
    extra: ClassVar[Literal["forbid"] | None] = None
    """What to do with a stored field that the model does not have. By default the model decides."""

    def __init__(self, model: type[S]) -> None:
        self.model = model
        self.name = getattr(model, "__name__", str(model))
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
        that made it, and no later reader sees it.
        """
        try:
            text = self._write(value)
            copy = self.read(text)
        except ValidationError as error:
            raise self.error(
                f"this {self.name} could not be read back ({causes(error)}); correct it"
            ) from None
        except PydanticSerializationError:
            raise self.error(
                f"a {type(value).__name__} cannot be stored as {self.name}; give it values of the declared types"
            ) from None
        if not is_same(value, copy):
            raise self.error(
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

    def _write(self, value: S) -> str:
        return self._serializer.to_json(value, by_alias=True, round_trip=True, warnings="error").decode()

    def read(self, text: str) -> S:
        """The value that `dump` wrote. Raises pydantic's `ValidationError` if it no longer fits the model."""
        value: S = self._validator.validate_json(text, extra=self.extra, by_name=True)
        return value


def causes(error: ValidationError) -> str:
    """Names fields and quotes no values."""
    found = error.errors(include_input=False, include_url=False)[:5]
    return "; ".join(f"{'.'.join(map(str, one['loc'])) or 'the value'}: {one['type']}" for one in found)
