"""`ctx.step`: look for a stored result; if there is none, make the call and commit what it returns."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from pydantic import ValidationError

from dostavka.contracts.codec import ExactCodec, causes
from dostavka.errors import ConfigurationError, ContractError, StepError, TransactionError
from dostavka.handling.step_store import StepStore
from dostavka.store.records import Delivery, StepAddress, StepResult

LONGEST_NAME = 255
"""In bytes of UTF-8."""

_PLAIN = "return plain JSON values, such as the fields that you need in a dict, or name its type in returns="
_ONLY_ASYNC = "only an async def handler can await a step; declare it so, or pass a plain function"


class StepCall:
    """One call of `ctx.step`, with its arguments checked."""

    def __init__(
        self, subscription: str, delivery: Delivery, name: str, function: Callable[[str], Any], returns: Any
    ) -> None:
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= LONGEST_NAME:
            raise StepError(
                f'a step needs a name of up to {LONGEST_NAME} bytes of printable text, as in ctx.step("charge", ...)'
            )
        if not callable(function):
            raise StepError(
                f"the step {name!r} was given a {type(function).__name__}; pass a function that takes the"
                " idempotency key, as in `lambda key: provider.charge(idempotency_key=key)`"
            )
        try:
            self.codec = _codec_for(returns)
        except (ConfigurationError, TypeError):
            raise StepError(
                f"returns= of the step {name!r} cannot be stored as JSON; use a pydantic model, a dataclass or a"
                " type such as list[datetime]"
            ) from None
        self.subscription = subscription
        self.address = StepAddress(delivery.id, delivery.source, delivery.seq, name)
        self.attempt = delivery.attempts + 1
        self.ordinal = 0
        self.name = name
        self.function = function

    def dump(self, value: object, max_size: int) -> str:
        try:
            text = self.codec.dump(value)
        except ContractError as error:
            advice = _PLAIN if self.codec.model is Any else error
            raise StepError(
                f"the step {self.name!r} made its call, but the {type(value).__name__} that it returned would not"
                f" be read back the same: {advice}"
            ) from None
        if (size := len(text.encode())) > max_size:
            raise StepError(
                f"the step {self.name!r} made its call, but its result has {size:,} bytes and max_size is"
                f" {max_size:,}; store the data elsewhere, and return where it is"
            )
        return text

    def load(self, text: str) -> Any:
        try:
            return self.codec.read(text)
        except ValidationError as error:
            raise StepError(
                f"the stored result of the step {self.name!r} does not fit {self.codec.name} ({causes(error)});"
                " correct the type and replay it, or replay it with --fresh-steps to make the call again"
            ) from None


@functools.lru_cache(256)
def _codec_for(returns: Any) -> ExactCodec[Any]:
    return ExactCodec(returns)


class AttemptSteps:
    """The steps of one attempt. Several may run at once, on tasks or threads.

    Every attempt gets a result as it is read from its JSON, the first one too. So all attempts see the same.
    """

    def __init__(self, store: StepStore, require_usable: Callable[[], None], max_size: int) -> None:
        self._store = store
        self._require_usable = require_usable
        self._max_size = max_size
        self._used: dict[StepAddress, StepCall] = {}
        self._failure: Exception | None = None
        """An error of the library's own. A handler that hides it may take a call that was made for one that failed."""
        self._has_failed = False
        self._coroutines: list[tuple[str, Coroutine[Any, Any, Any]]] = []
        self._running: set[asyncio.Event] = set()

    def run(self, step: StepCall, key: str) -> Any:
        with self.own_errors():
            self._use_name(step)
            text = self._store.find(step.subscription, step.address).result()
        if text is None:
            with self._calling(step):
                value = step.function(key)
            with self.own_errors():
                if inspect.iscoroutine(value):
                    value.close()
                    raise StepError(f"the function of the step {step.name!r} is async, and {_ONLY_ASYNC}")
                text = self._store.record(self._result(step, value)).result()
        with self.own_errors():
            return step.load(text)

    def run_async(self, step: StepCall, key: str) -> Coroutine[Any, Any, Any]:
        coroutine = self._run_async(step, key)
        self._coroutines.append((step.name, coroutine))
        return coroutine

    async def _run_async(self, step: StepCall, key: str) -> Any:
        self._running.add(ended := asyncio.Event())
        text = None
        try:
            with self.own_errors():
                self._use_name(step)
                text = await asyncio.wrap_future(self._store.find(step.subscription, step.address))
            if text is None:
                with self._calling(step):
                    value = step.function(key)
                    if inspect.isawaitable(value):
                        value = await value
                with self.own_errors():
                    text = await asyncio.wrap_future(self._store.record(self._result(step, value)))
        except asyncio.CancelledError:
            self._used.pop(step.address, None)  # as after any error, the handler may try again
            raise
        finally:
            self._running.remove(ended)
            ended.set()
        with self.own_errors():
            return step.load(text)

    def _use_name(self, step: StepCall) -> None:
        self.require_sound()
        if self._used.setdefault(step.address, step) is not step:
            raise StepError(
                f"this message has had a step named {step.name!r} in this attempt already; give each call a name"
                ' of its own, as in f"mail {recipient.id}", also across the handlers of one subscription'
            )
        step.ordinal = len(self._used)

    @contextlib.contextmanager
    def _calling(self, step: StepCall) -> Iterator[None]:
        # The attempt may have been given up while the result was looked for.
        self._require_usable()
        self.require_sound()
        if self._has_failed:
            raise TransactionError(
                f"the handler has failed, so its step {step.name!r} is left to the next attempt"
            )
        try:
            yield
        except Exception:
            del self._used[step.address]  # it has no result, so the handler may try again at once
            raise

    def _result(self, step: StepCall, value: object) -> StepResult:
        return StepResult(step.address, step.attempt, step.ordinal, step.dump(value, self._max_size))

    @contextlib.contextmanager
    def own_errors(self) -> Iterator[None]:
        """An error in this block fails the attempt, even if the handler catches it."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            raise

    def require_sound(self) -> None:
        """Raise the first error of the library's own again, if there has been one."""
        if self._failure is not None:
            raise self._failure

    async def handler_ended(self, has_failed: bool) -> None:
        """Start none of the steps that an async handler has left behind, and wait for the calls under way.

        `asyncio.gather` leaves its other tasks running when one fails. The retry must find their results.
        """
        coroutines, self._coroutines = self._coroutines, []
        unfinished = [
            name for name, one in coroutines if inspect.getcoroutinestate(one) != inspect.CORO_CLOSED
        ]
        if has_failed:
            self._has_failed = True
        elif unfinished and self._failure is None:
            self._failure = StepError(
                f"the handler ended before its step {unfinished[0]!r}; write `await ctx.step(...)`"
            )
        for ended in list(self._running):
            await ended.wait()
