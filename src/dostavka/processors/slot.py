"""The names under which `files` and `live` import from `key_state`."""

from dostavka.processors.key_state import KeyState as Slot
from dostavka.processors.key_state import StatefulStep as Keeper
from dostavka.processors.key_state import other_step

__all__ = ["Keeper", "Slot", "other_step"]
