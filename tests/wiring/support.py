import pytest

from tests.stacks import STACKS


def on(*names):
    stacks = [next(stack for stack in STACKS if stack.name == name) for name in names]
    return pytest.mark.parametrize("world", stacks, ids=names, indirect=True)
