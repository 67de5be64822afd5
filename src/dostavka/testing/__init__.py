"""Tests of services on the real engine, with no broker, no background threads and a clock that stands still."""

from dostavka.testing.harness import Harness
from dostavka.testing.recorder import Failed

__all__ = ["Failed", "Harness"]
