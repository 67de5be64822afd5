"""Event and Command, and what their class keywords declare."""

import difflib
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict

from dostavka.contracts.envelope import Envelope
from dostavka.contracts.layout import Layout
from dostavka.contracts.routing import command_key
from dostavka.errors import ContractError

MAX_VERSION = 2**31 - 1  # a CloudEvents integer
_KEYWORDS = (
    *("type", "version", "key", "key_space", "envelope"),
    *("unknown_fields", "exchange", "routing_key", "owner"),
)
_DOTTED_WORDS = re.compile(r"[^\s.*#]+(\.[^\s.*#]+)*")


@dataclass(frozen=True, slots=True)
class Spec:
    """What a contract declares. `exchange` is None for the namespace's own."""

    type: str
    version: int
    key: str | None
    key_space: str | None
    envelope: Envelope | None
    is_command: bool
    owner: str | None
    exchange: str | None
    routing_key: str
    binding_keys: tuple[str, ...]
    unknown_fields: Literal["refuse", "ignore"]
    layout: Layout | None = field(compare=False, repr=False)
    is_pattern: bool = False
    """True for `Raw.matching`, whose `type` is a pattern of types."""
    key_place: str | None = None
    """For a pattern, where in the body its key is, if the sender states none."""

    def __str__(self) -> str:
        return f"{self.type} version {self.version}"


class Message(BaseModel):
    """The base of `Event` and `Command`. A subclass without `type=` only shares fields and keywords."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,
        cache_strings="keys",  # as in `validation.parse`
    )
    __dostavka_spec__: ClassVar[Spec | None] = None
    __dostavka_keywords__: ClassVar[dict[str, Any]] = {}
    __dostavka_kind__: ClassVar[str | None] = None

    if TYPE_CHECKING:

        def __init_subclass__(
            cls,
            *,
            type: str | None = None,
            version: int = 1,
            key: str | None = None,
            key_space: str | None = None,
            envelope: Envelope | None = None,
            unknown_fields: Literal["refuse", "ignore"] = "refuse",
            exchange: str | None = None,
            routing_key: str | None = None,
            owner: str | None = None,
            **config: Any,
        ) -> None: ...

    else:

        def __init_subclass__(cls, **keywords):
            super().__init_subclass__()

        def __init__(self, /, **data):
            # Passing `extra` extends the contract's rule to nested models, which would drop unknown fields.
            self.__pydantic_validator__.validate_python(
                data, self_instance=self, extra=self.model_config["extra"]
            )

        __init__.__pydantic_base_init__ = True

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        for name in keywords:
            if name not in _KEYWORDS:
                raise ContractError(f"{cls.__name__}: unknown keyword {name}={_suggest(name, _KEYWORDS)}")
        inherited: dict[str, Any] = {}
        for base in reversed(cls.__mro__[1:]):
            inherited |= vars(base).get("__dostavka_keywords__", {})
        inherited.pop("version", None)
        if "version" not in keywords:  # only a new version of its parent keeps the parent's type
            inherited.pop("type", None)
        cls.__dostavka_keywords__ = keywords
        declared = inherited | keywords

        unknown_fields = declared.get("unknown_fields", "refuse")
        if unknown_fields not in ("refuse", "ignore"):
            raise ContractError(f'{cls.__name__}: unknown_fields= must be "refuse" or "ignore"')
        extra: Literal["ignore", "forbid"] = "ignore" if unknown_fields == "ignore" else "forbid"
        if cls.model_config.get("extra") != extra:
            if "unknown_fields" not in declared:
                raise ContractError(f'{cls.__name__}: declare unknown_fields="ignore" in place of extra=')
            cls.model_config["extra"] = extra
            cls.model_rebuild(force=True, raise_errors=False)
        cls.__dostavka_spec__ = None if declared.get("type") is None else _declare(cls, declared)


def spec_of(cls: type[Message]) -> Spec:
    """What a contract's class declares. Raises `ContractError` for anything that is no contract."""
    spec = getattr(cls, "__dostavka_spec__", None)
    if spec is not None and isinstance(cls, type):
        return spec  # type: ignore[no-any-return]
    if not isinstance(cls, type):
        raise ContractError(f"expected a contract class, not an instance of {type(cls).__name__}")
    if issubclass(cls, Message):
        raise ContractError(
            f'{cls.__name__} declares no type, so it cannot be sent or handled; add type="..." to its class'
        )
    raise ContractError(f"{cls.__name__} is not a contract; derive it from dostavka.Event or Command")


def json_names(cls: type[Message]) -> dict[str, str]:
    """Each field's name in the contract's own JSON."""
    return {name: info.serialization_alias or name for name, info in cls.model_fields.items()}


def _time_fields(cls: type[Message]) -> set[str]:
    """The JSON names of the fields that hold a datetime."""

    def holds_time(annotation: Any) -> bool:
        return annotation in (datetime, AwareDatetime) or any(map(holds_time, get_args(annotation)))

    names = json_names(cls)
    return {names[name] for name, info in cls.model_fields.items() if holds_time(info.annotation)}


def _suggest(name: object, choices: Any) -> str:
    close = difflib.get_close_matches(str(name), list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else f"; choose from: {', '.join(choices) or 'none'}"


def _declare(cls: type[Message], declared: dict[str, Any]) -> Spec:
    """Check a class's keywords, with those that it inherits, and work out its route."""

    def refuse(problem: str) -> ContractError:
        return ContractError(f"{cls.__name__}: {problem}")

    def text(name: str, limit: int, *, words: bool = False, empty: bool = False) -> str | None:
        value = declared.get(name)
        if value is None:
            return None
        if not isinstance(value, str) or not value.isprintable() or not (value or empty):
            raise refuse(f"{name}= must be printable text, not {value!r}")
        if len(value.encode()) > limit:
            raise refuse(f"{name}= is {len(value.encode())} bytes long; the limit is {limit}")
        if words and not _DOTTED_WORDS.fullmatch(value):
            raise refuse(f"{name}={value!r} must be words joined by dots, with no spaces, * or #")
        return value

    if cls.__dostavka_kind__ is None:
        raise refuse("derive it from Event or Command, not from Message")
    is_command = cls.__dostavka_kind__ == "command"
    name, owner = text("type", 200, words=True), text("owner", 200, words=True)
    assert name is not None
    if name.startswith("to."):
        raise refuse('types that start with "to." are kept for the routing of commands; choose another')
    if is_command and owner is None:
        raise refuse('a command needs owner="...", the name of the service that handles it')
    if owner is not None and not is_command:
        raise refuse("an event has no owner; remove owner=, or derive it from Command")
    version = declared.get("version", 1)
    if type(version) is not int or not 1 <= version <= MAX_VERSION:
        raise refuse(f"version= must be an integer from 1 to {MAX_VERSION}, not {version!r}")
    key, key_space = text("key", 255), text("key_space", 100)
    if key is not None and key not in cls.model_fields:
        raise refuse(f"key={key!r} names no field{_suggest(key, cls.model_fields)}")
    if key is None and key_space is not None:
        raise refuse("key_space= needs key=, the field that holds the key")
    envelope = declared.get("envelope")
    if envelope is not None and not isinstance(envelope, Envelope):
        raise refuse("envelope= must be a dostavka.Envelope")

    exchange, given = text("exchange", 255, empty=True), text("routing_key", 255, empty=True)
    routing_key = given if given is not None else command_key(owner, name) if is_command else name
    if len(routing_key.encode()) > 255:
        raise refuse("owner= and type= together make a routing key over 255 bytes; shorten one")
    # Another system may send a command under its bare type, without the "to.<owner>." in front.
    also_bare = is_command and routing_key != name and (exchange is None or given is None)
    binding_keys = (routing_key, name) if also_bare else (routing_key,)
    return Spec(
        type=name,
        version=version,
        key=key,
        key_space=key_space,
        envelope=envelope,
        is_command=is_command,
        owner=owner,
        exchange=exchange,
        routing_key=routing_key,
        binding_keys=binding_keys if envelope is None or envelope.amqp else (),
        unknown_fields=declared.get("unknown_fields", "refuse"),
        layout=Layout(cls.__name__, envelope, json_names(cls), _time_fields(cls)) if envelope else None,
    )


class Event(Message):
    """A fact. Every subscription that handles its type gets it.

        class OrderPlaced(Event, type="order.placed", key="order_id"):
            order_id: int
            total: Decimal

    It is a frozen pydantic model, and its class keywords declare its contract. A subclass without `type=`
    only shares its fields and keywords with its own subclasses.

    | Class keyword | Meaning |
    |---|---|
    | `type` | Its name on the wire: words joined by dots. |
    | `version` | Its schema's version, 1 by default. Raise it for a change that an older reader would refuse. |
    | `key` | The field within whose value messages keep their order. Without one they have no order. |
    | `key_space` | Keeps its keys apart from equal keys of other contracts, such as order 7 and customer 7. |
    | `unknown_fields` | With "refuse", the default, an unknown field makes a dead letter. "ignore" drops the field. |
    | `envelope` | Another system's JSON shape, in place of a CloudEvent. |
    | `exchange` | Another system's exchange, in place of the namespace's. |
    | `routing_key` | In place of the type. |
    """

    __dostavka_kind__ = "event"


class Command(Message):
    """A request to one service, whose workers share the work. It waits for that service, however long.

        class ReserveStock(Command, type="stock.reserve", owner="warehouse", key="sku"):
            sku: str

    It takes the class keywords of `Event`, and needs `owner=`, the name of the service that handles it.
    """

    __dostavka_kind__ = "command"


class Refusal(Event, type="dostavka.refused"):
    """The owner's answer that it will not carry out a command. `ctx.refuse` writes it, and undoes the handler's work.

    Attributes:
        command_id: The command's id.
        command_type: Its type.
        reason: Why, in the owner's words.
        owner: The service that has refused.
    """

    command_id: str
    command_type: str
    reason: str
    owner: str
