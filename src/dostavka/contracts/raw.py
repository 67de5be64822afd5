"""A message of a type that has no contract here."""

import re
from functools import cache
from typing import Any

from dostavka.contracts.envelope import Envelope
from dostavka.contracts.message import Event, Spec
from dostavka.errors import ContractError

_WORD = r"([^\s.*#]+|\*|#)"
_PATTERN = re.compile(rf"{_WORD}(\.{_WORD})*")


class Raw(Event):
    """A message as it came, with no contract to check it. `service.on_any` handlers get these.

    Attributes:
        type: The type that its sender gave it.
        version: Its schema version: 1 if it states none, and None if it states one that is no whole number.
        data: Its data: a JSON value, a `str` for text or XML, `bytes` for anything else, or None.
        content_type: The media type of its data, if it states one.
        body: The whole message, decompressed.
    """

    type: str
    version: int | None
    data: Any
    content_type: str | None
    body: bytes

    @staticmethod
    def matching(
        pattern: str, *, exchange: str | None = None, envelope: Envelope | None = None, key: str | None = None
    ) -> "RawContract":
        """A contract that stands for every type that fits a pattern, as in `source("feed", Raw.matching("#"))`.

        Args:
            pattern: Words joined by dots, where `*` is any one word and `#` any number of words.
            exchange: Another system's exchange to bind the pattern to, in place of the namespace's.
            envelope: The shape of the messages, if they are no CloudEvents.
            key: A dotted path in the JSON body, such as "data.order_id". It orders the messages of another
                system, which states no key of its own.
        """
        if not isinstance(pattern, str) or not _PATTERN.fullmatch(pattern) or len(pattern.encode()) > 200:
            raise ContractError(f'{pattern!r} is no pattern of types; write one such as "order.*" or "#"')
        if not isinstance(envelope, Envelope | None):
            raise ContractError("envelope= must be a dostavka.Envelope")
        if key is not None and not (isinstance(key, str) and all(key.split("."))):
            raise ContractError(f'key={key!r} is no place in a body; write a path such as "data.order_id"')
        return _contract_for(pattern, exchange, envelope, key)


RawContract = type[Raw]


@cache
def _contract_for(
    pattern: str, exchange: str | None, envelope: Envelope | None, key: str | None
) -> RawContract:
    """One class for equal arguments, since a subscription finds its handlers by the message's class."""
    contract: RawContract = type("Raw", (Raw,), {"__module__": __name__})
    contract.__dostavka_spec__ = Spec(
        type=pattern,
        version=1,
        key=None,
        key_space=None,
        envelope=envelope,
        is_command=False,
        owner=None,
        exchange=exchange,
        routing_key=pattern,
        binding_keys=(pattern,) if envelope is None or envelope.amqp else (),
        unknown_fields="refuse",
        layout=None,
        is_pattern=True,
        key_place=key,
    )
    return contract
