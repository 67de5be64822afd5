"""From a contract's instance to the bytes that every attempt will carry."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_json

from dostavka.contracts import cloudevents, foreign
from dostavka.contracts.arrival import ATTRIBUTES
from dostavka.contracts.envelope import HEADER, Envelope, Parts, checked_headers
from dostavka.contracts.keys import as_attribute, bounded, key_text, new_id, stored_key
from dostavka.contracts.layout import Layout, pick, put
from dostavka.contracts.message import Message, Spec, spec_of
from dostavka.contracts.times import as_number
from dostavka.contracts.validation import parse, validate
from dostavka.errors import ContractError, MessageTooLarge

_EXTENSION_NAME = re.compile("[a-z0-9]{1,64}")
_MAX_EXTENSIONS = 16 << 10  # headers must fit in one AMQP frame

_PLAIN = frozenset({str, int, type(None)})


@dataclasses.dataclass(slots=True)
class Encoded:
    """`key` is the stored key. `source` is the envelope's own, if the contract has one."""

    id: str
    source: str
    type: str
    key: str | None
    body: bytes
    content_type: str
    headers: dict[str, str] | None


def encode(
    message: Message,
    *,
    source: str,
    id: str | UUID | None = None,
    make_id: Callable[[bytes], str] | None = None,
    correlation_id: str | None = None,
    causation_id: str | None = None,
    reply_to: str | None = None,
    extensions: Mapping[str, str] | None = None,
    max_size: int = 1 << 20,
) -> Encoded:
    """A message as a CloudEvent, or in its contract's envelope.

    The bytes are read back at once. So a message that no reader would take fails here, before it is committed.
    Without `id`, it gets the one that `make_id` makes of its data, or else a new one.
    """
    if isinstance(message, type):
        raise ContractError(f"expected a message, not the class {message.__name__}; create an instance")
    spec = spec_of(type(message))
    if spec.is_pattern or "*" in spec.routing_key or "#" in spec.routing_key:
        raise ContractError(f"{spec} can only be received: its routing_key is a pattern")
    if id is not None:
        id = _checked("id", str(id) if isinstance(id, UUID) else id)
    if extensions:
        _check_extensions(extensions)
    data = _serialize(message, spec)
    _check_size(spec, data, max_size if spec.layout is None else 2 * max_size + 4096)
    value = None if spec.key is None else getattr(message, spec.key, None)
    key = None if value is None else key_text(value)
    if key == "":
        raise ContractError(f"{spec}: its key, {spec.key}, is empty; give it a value")
    stored = None if key is None else stored_key(key, spec.key_space)
    default_id = id or (new_id() if make_id is None else make_id(data))

    if spec.layout is not None:
        id, body, own_headers = _in_envelope(message, spec, spec.layout, data, id, default_id)
        _check_size(spec, body, max_size)
        source = spec.layout.envelope.source
        beside = {"source": source, "id": id, "type": spec.type, "version": str(spec.version), "key": stored}
        beside |= {"correlation-id": correlation_id, "causation-id": causation_id, "reply-to": reply_to}
        if not isinstance(spec.layout.envelope.time, str):
            beside["time"] = datetime.now(UTC).isoformat()
        headers = {HEADER + name: bounded(value) for name, value in beside.items() if value}
        headers = {**(extensions or {}), **own_headers, **headers}
        return Encoded(id, source, spec.type, stored, body, spec.layout.envelope.content_type, headers)

    id = default_id
    event = {
        "specversion": "1.0",
        "id": id,
        "source": _checked("source", source),
        "type": spec.type,
        "time": datetime.now(UTC),
        "datacontenttype": "application/json",
        "schemaversion": spec.version,
    }
    if key is not None:
        if not key.isprintable():
            check_attribute(f"{spec}: its key, {spec.key},", key)
        event["partitionkey"] = key
        if spec.key_space:
            event["keyspace"] = spec.key_space
    # These may come from another system's message, whose handler must still be able to publish.
    if correlation_id:
        event["correlationid"] = bounded(as_attribute(correlation_id))
    if causation_id:
        event["causationid"] = bounded(as_attribute(causation_id))
    if reply_to:
        event["replyto"] = as_attribute(reply_to)
    if extensions:
        event.update(extensions)
    body = b'%b,"data":%b}' % (to_json(event)[:-1], data)
    _check_size(spec, body, max_size)
    if not _reads_back_in_one_pass(message, data):
        # The brackets stand for the event around the data, which counts towards the limit on nesting.
        _read_back(message, spec, parse(b"[%b]" % data, spec.type)[0])
    return Encoded(id, source, spec.type, stored, body, cloudevents.CONTENT_TYPE, None)


def check_attribute(what: str, text: str) -> None:
    if as_attribute(text) != text:
        raise ContractError(
            f"{what} holds a control character or a noncharacter, which CloudEvents forbids; remove or encode it"
        )


def _checked(name: str, text: object) -> str:
    if isinstance(text, str) and text and text.isprintable() and bounded(text) == text:
        return text
    raise ContractError(f"a message's {name} must be printable text of 1 to 255 bytes")


def _check_extensions(extensions: Mapping[str, str]) -> None:
    for name, value in extensions.items():
        if not isinstance(name, str) or not _EXTENSION_NAME.fullmatch(name) or name in ATTRIBUTES:
            raise ContractError(f"{name!r} cannot name an extension; use a name of your own in a-z and 0-9")
        if not isinstance(value, str) or not value.isprintable():
            raise ContractError(f"the extension {name} must be printable text")
    if sum(len(name) + len(value.encode()) for name, value in extensions.items()) > _MAX_EXTENSIONS:
        raise MessageTooLarge(f"a message's extensions are over {_MAX_EXTENSIONS} bytes; use its fields")


def _check_size(spec: Spec, body: bytes, limit: int) -> None:
    if len(body) > limit:
        raise MessageTooLarge(
            f"{spec} takes at least {len(body)} bytes and the limit is {limit}; "
            "raise the service's size limit, or send a reference to the data"
        )


def _serialize(message: Message, spec: Spec) -> bytes:
    serializer = message.__pydantic_serializer__
    options: dict[str, Any] = {"by_alias": True, "round_trip": True, "warnings": False}
    try:
        return serializer.to_json(message, **options)
    except (ValueError, TypeError, RecursionError):
        pass
    culprit = "a field"
    for name in type(message).model_fields:
        try:
            serializer.to_json(message, include={name}, **options)
        except (ValueError, TypeError, RecursionError):
            culprit = name
            break
    raise ContractError(
        f"{spec}: {culprit} cannot be written as JSON; look for an object of an undeclared type, "
        "half a surrogate pair, a cycle, or nesting deeper than 200 levels"
    )


def _in_envelope(
    message: Message, spec: Spec, layout: Layout, data: bytes, id: str | None, default_id: str
) -> tuple[str, bytes, dict[str, str]]:
    """The message's id, its body in the envelope's shape, and the envelope's own headers."""
    envelope = layout.envelope
    if callable(envelope.data) and envelope.body is None:
        raise ContractError(f"{spec} can only be received: its envelope has no body= function to write it")
    fields = parse(data, spec.type)
    if envelope.utc != "Z" and b'Z"' in data:
        fields = _spell_offsets(fields, message.model_dump(by_alias=True, round_trip=True, warnings=False))
    parts = Parts(default_id, spec.type, spec.version, datetime.now(UTC), fields, message)
    body, headers = _body(layout, parts), _headers(envelope, parts)

    properties = {"message_id": parts.id, "type": spec.type, "routing_key": spec.routing_key}
    written = foreign.Received(parse(body, spec.type), properties, headers)
    found = _checked("id", foreign.id_of(envelope, written))
    foreign.check_id(envelope, found)
    if id is not None and found != (id.lower() if envelope.id_format == "uuid" else id):
        raise ContractError(f"{spec} takes its id from its own fields, and id= differs; leave id= out")
    _check_attributes(spec, envelope, written)

    content = foreign.content_of(spec, written)
    # A field left as None for the writer to fill is meant to read back differently.
    filled = [
        n for n, path in layout.fields.items() if fields.get(n) is None and pick(content, path) is not None
    ]
    if filled:
        validate(type(message), spec, layout.unpack(content))
        for name in filled:
            put(content, layout.fields[name], None)
    _read_back(message, spec, layout.unpack(content))
    if found != parts.id:
        headers = _headers(envelope, dataclasses.replace(parts, id=found))
    return found, body, headers


def _body(layout: Layout, parts: Parts) -> bytes:
    envelope = layout.envelope
    if envelope.body is not None:
        return to_json(envelope.body(parts))
    time: str | int = parts.time.isoformat().replace("+00:00", envelope.utc)
    if envelope.time_unit is not None:
        time = as_number(parts.time, envelope.time_unit)
    attributes = {"id": parts.id, "type": parts.type, "version": parts.version, "time": time}
    return to_json(layout.pack(attributes, parts.data))


def _headers(envelope: Envelope, parts: Parts) -> dict[str, str]:
    return checked_headers(envelope.headers(parts)) if callable(envelope.headers) else dict(envelope.headers)


def _check_attributes(spec: Spec, envelope: Envelope, written: foreign.Received) -> None:
    """A field or a function may have put something else where a reader looks for these."""
    types = foreign.stated_types(envelope, written)
    if spec.type not in types and (types or isinstance(envelope.type, str)):
        raise ContractError(f"{spec}: {envelope.attributes.get('type', 'its type')} must be {spec.type!r}")
    if envelope.version is not None and written.find("version", envelope.version) != spec.version:
        raise ContractError(f"{spec}: {envelope.version} must be {spec.version!r}")
    try:
        foreign.time_of(envelope, written)
    except ContractError as error:
        raise ContractError(f"{spec}: {error}") from None


def _spell_offsets(plain: Any, rich: Any) -> Any:
    """Writes UTC as +00:00 in the values that are datetimes, and leaves look-alike text alone."""
    if isinstance(rich, datetime) and isinstance(plain, str) and plain.endswith("Z"):
        return plain[:-1] + "+00:00"
    if isinstance(plain, dict) and isinstance(rich, dict):
        return {name: _spell_offsets(value, rich.get(name)) for name, value in plain.items()}
    if isinstance(plain, list) and isinstance(rich, list | tuple) and len(plain) == len(rich):
        return list(map(_spell_offsets, plain, rich))
    return plain


def _reads_back_in_one_pass(message: Message, data: bytes) -> bool:
    """The usual case in one pass: fields that are only text and whole numbers, and come back equal."""
    if not _PLAIN.issuperset(map(type, message.__dict__.values())):
        return False
    try:
        copy = message.__pydantic_validator__.validate_json(data, strict=True)
    except Exception:
        return False
    return bool(copy.__dict__ == message.__dict__)


def _read_back(message: Message, spec: Spec, data: Any) -> None:
    """Raise `ContractError` unless a reader would get a message equal to this one from `data`."""
    try:
        copy = validate(type(message), spec, data)
    except ContractError as error:
        raise ContractError(f"a reader would refuse this message: {error}") from None
    if copy.__dict__ == message.__dict__:
        return
    for name in type(message).model_fields:
        if name in message.__dict__ and not is_same(message.__dict__[name], copy.__dict__[name]):
            raise ContractError(
                f"{spec}: {name} would be read back as a different value; give it a type that JSON keeps "
                "(not a secret, a subclass, NaN, or a rich value under Any)"
            )
    for name in message.__dict__.keys() - copy.__dict__.keys():
        if not hasattr(type(message), name):  # otherwise it is a cached property
            raise ContractError(f"{spec} has no field {name!r}; check the names given to model_copy")


def is_same(one: Any, other: Any) -> bool:
    """Equality of what travels: private attributes do not, and a datetime travels as an instant."""
    if one == other:
        return True
    if isinstance(one, datetime) and isinstance(other, datetime) and one.tzinfo and other.tzinfo:
        return one - other == timedelta(0)  # == is always false in the hour that the clocks repeat
    if type(one) is not type(other):
        return False
    if isinstance(one, BaseModel):
        names = [*type(one).model_fields]
    elif dataclasses.is_dataclass(one):
        names = [field.name for field in dataclasses.fields(one)]
    elif isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[name], other[name]) for name in one)
    else:
        return isinstance(one, list | tuple) and len(one) == len(other) and all(map(is_same, one, other))
    return all(is_same(getattr(one, name, None), getattr(other, name, None)) for name in names)
