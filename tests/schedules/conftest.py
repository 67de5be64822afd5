from tests.isolation.conftest import python, release, world
from tests.operations.conftest import cli
from tests.testing_kit.conftest import new_service

__all__ = ["cli", "new_service", "python", "release", "world"]
