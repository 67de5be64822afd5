"""`Service.answer`: waits for a command's reply or refusal, and reads it."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from uuid import UUID

from pydantic_core import from_json

from dostavka.contracts import Event, Message, Reader, Refusal, bounded, spec_of
from dostavka.contracts.envelope import HEADER
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.retry import require_number
from dostavka.errors import (
    ConfigurationError,
    ContractError,
    DatabaseError,
    NoAnswer,
    UnknownContract,
    summary,
)
from dostavka.operations.common import command
from dostavka.publishing.drafts import current_service
from dostavka.store import answers
from dostavka.store.answers import KeptAnswer

_LAST_LOOK = 1.0
"""The seconds beyond the timeout that the last look may take, before the database counts as silent."""

Replies = Sequence[type[Event]]


def answer(service: Declaration, command_id: str | UUID, replies: Replies, timeout: float) -> Message:
    """Wait for a command's reply or refusal. `Service.answer` describes the arguments."""
    wanted = _checked(service, command_id, replies, timeout)
    _require_no_event_loop()
    with _explaining_timeouts(wanted, timeout):
        if driver := service.waiters.test_driver:
            kept = driver.run_until(partial(_look, service, wanted), timeout)
        else:
            with _requested(service, wanted, timeout) as result:
                kept = result.result(timeout + _LAST_LOOK)
    return _read(service, kept, wanted, replies, timeout)


async def answer_async(
    service: Declaration, command_id: str | UUID, replies: Replies, timeout: float
) -> Message:
    """Carry out `Service.answer_async`."""
    wanted = _checked(service, command_id, replies, timeout)
    with _explaining_timeouts(wanted, timeout):
        if driver := service.waiters.test_driver:
            kept = await driver.run_until_async(partial(_look, service, wanted), timeout)
        else:
            with _requested(service, wanted, timeout) as result:
                kept = await asyncio.wait_for(asyncio.wrap_future(result), timeout + _LAST_LOOK)
    return _read(service, kept, wanted, replies, timeout)


def _checked(service: Declaration, command_id: object, replies: Replies, timeout: float) -> str:
    """The command's id as it is stored, once it is clear that waiting for it makes sense."""
    if not isinstance(command_id, str | UUID) or not command_id:
        raise ConfigurationError(
            f"answer takes the id that send returned, not {type(command_id).__name__}; in async code, await send"
        )
    for contract in replies:
        if not (isinstance(contract, type) and issubclass(contract, Event)):
            raise ConfigurationError(
                "after the id, answer takes the classes of the replies, as in answer(id, Reserved, timeout=5)"
            )
        spec_of(contract)
    require_number("timeout=, in seconds,", timeout, 0)
    if not service.retention.answers:
        raise ConfigurationError(f"{service.name} keeps no answers; remove answers=0 from its Retention")
    if current_service.get() is not None:
        raise ConfigurationError(
            "a handler cannot wait for an answer, since its command leaves only when it commits;"
            " give the reply and Refusal a handler of their own, or write a saga"
        )
    return bounded(str(command_id))


def _require_no_event_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise ConfigurationError("answer would block the running event loop; await answer_async in its place")


@contextmanager
def _requested(service: Declaration, command_id: str, timeout: float) -> Iterator[Future[KeptAnswer | None]]:
    result = service.waiting.answers.request(command_id, timeout)
    try:
        yield result
    finally:
        result.cancel()


def _look(service: Declaration, command_id: str) -> KeptAnswer | None:
    return service.database.connection().run(answers.find, service.full_name, [command_id]).get(command_id)


@contextmanager
def _explaining_timeouts(command_id: str, timeout: float) -> Iterator[None]:
    """After an outage the outcome is just as unknown as after a slow owner, so callers get the same error."""
    unknown = f"no answer to the command {command_id!r} could be read within {timeout:g} s"
    try:
        yield
    except DatabaseError as error:
        raise NoAnswer(f"{unknown}: {summary(error)}") from error
    except TimeoutError:
        raise NoAnswer(f"{unknown}: the database is silent") from None


def _read(
    service: Declaration, kept: KeptAnswer | None, command_id: str, replies: Replies, timeout: float
) -> Message:
    if kept is None:
        raise NoAnswer(
            f"the command {command_id!r} has had no answer within {timeout:g} s, and may still be carried out."
            " It is answered here if it was sent outside a handler, its transaction has committed, and its"
            f" handler calls ctx.reply or ctx.refuse; `{command('trace', command_id)}` shows where it is"
        )
    contracts = (
        [Refusal] if kept.type == spec_of(Refusal).type else replies or _contracts_of(service, kept.type)
    )
    reader = Reader(contracts, service.upcasters, service.max_size, service.namespace)
    if not reader.takes(kept.type):
        raise ContractError(
            f"the command {command_id!r} was answered with {kept.type}; add its class to the call of answer"
        )
    # The copy came by another route, under an id and a type of its own. An envelope may look for the answer's.
    properties = from_json(kept.properties)
    properties |= {"type": kept.type, "message_id": properties["headers"].get(HEADER + "id")}
    for spec in reader.specs:
        if spec.type == kept.type:
            exchange = service.namespace if spec.exchange is None else spec.exchange
            properties |= {"exchange": exchange, "routing_key": spec.routing_key}
    return reader.decode(bytes(kept.body), properties).message


def _contracts_of(service: Declaration, type_name: str) -> Sequence[type[Message]]:
    """The classes that the service's own handlers would get for a type, or else those that Python has imported."""
    for subscription in service.handled:
        handled = [contract for contract in subscription.contracts if spec_of(contract).type == type_name]
        if handled:
            return handled

    # By name too, since reloading a module defines its classes again.
    imported = {
        (spec.version, f"{contract.__module__}.{contract.__qualname__}"): contract
        for contract in _subclasses(Event)
        if (spec := contract.__dostavka_spec__) and spec.type == type_name and not spec.is_pattern
    }
    if not imported:
        raise UnknownContract(
            f"the answer is a {type_name}, which no imported class declares; import its contract"
        )
    if len({version for version, _ in imported}) < len(imported):
        names = ", ".join(sorted(name for _, name in imported))
        raise ConfigurationError(f"{names} all declare {type_name}; name one, as in answer(id, TheClass)")
    # An older version is read through its upcaster, as it would be for a handler of the newer one.
    upcast = {upcaster.source for upcaster in service.upcasters}
    return [contract for contract in imported.values() if contract not in upcast]


def _subclasses(contract: type[Message]) -> Iterator[type[Message]]:
    for subclass in contract.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
