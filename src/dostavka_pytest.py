"""The pytest plugin. It stands outside the package, so that a run which never uses its fixture imports nothing."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from dostavka import Service
    from dostavka.testing import Harness

_SEED = "dostavka_seed"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dostavka")
    group.addoption("--dostavka-hostile", action="store_true", help="make every harness hostile")
    group.addoption("--dostavka-seed", type=int, metavar="N", help="the seed of every hostile harness")


@pytest.fixture
def dostavka_harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., Harness]]:
    """`dostavka_harness(*services, ...)` gives a `Harness` with those arguments, open until the test ends."""
    from dostavka.testing import Harness

    option = request.config.getoption

    def start(
        *services: Service, hostile: bool | None = None, seed: int | None = None, **options: Any
    ) -> Harness:
        if hostile is None:
            hostile = seed is not None or option("dostavka_hostile")
        if hostile and seed is None:
            seed = option("dostavka_seed")
        harness = stack.enter_context(Harness(*services, hostile=hostile, seed=seed, **options))
        if harness.seed is not None:
            request.node.user_properties.append((_SEED, harness.seed))
        return harness

    with ExitStack() as stack:
        yield start


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    for seed in [value for name, value in item.user_properties if name == _SEED and report.failed]:
        advice = f"Handlers were crashed and run again. Repeat with --dostavka-hostile --dostavka-seed={seed}"
        report.sections.append(("dostavka", advice))
