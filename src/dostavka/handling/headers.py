"""The headers of a batch, which has only those that all of its messages are sure to share."""

from collections.abc import Iterator, Mapping, Sequence

from dostavka.declarations.context import Context
from dostavka.errors import ContractError


class BatchHeaders(Mapping[str, str]):
    """The propagated headers, by which batches are kept apart."""

    def __init__(self, shared: Mapping[str, str], each: Sequence[Context]) -> None:
        self._shared = shared
        self._each = each

    def __getitem__(self, name: str) -> str:
        # Neither the first message's value nor `get`'s default would be right for all of them.
        if name not in self._shared and any(name in one.headers for one in self._each):
            raise ContractError(
                f"a batch has no single {name} header; read each message's own in ctx.each, or keep batches"
                f" apart by it with Service(propagate_headers=[{name!r}])"
            )
        return self._shared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shared)

    def __len__(self) -> int:
        return len(self._shared)
