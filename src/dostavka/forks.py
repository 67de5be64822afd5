"""Keeps a forked child from inheriting a running service.

A child that outlives its parent would keep the parent's sockets open. The database and the broker would
then take the dead parent for a frozen one, and its work would move only after half a minute.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

_sockets: WeakKeyDictionary[object, tuple[int, int]] = WeakKeyDictionary()
_lock = threading.Lock()


def in_child(callback: Callable[[], object]) -> None:
    """Have `callback` called in each child that this process forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def keep_from_children(owner: object, socket: int) -> None:
    """No child gets this socket, for as long as `owner` exists."""
    with _lock:
        _sockets[owner] = socket, os.fstat(socket).st_ino


def _drop_sockets() -> None:
    global _lock
    _lock = threading.Lock()
    if not _sockets:
        return
    # The numbers stay taken, because the child's copies of their owners may still write to them.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for socket, inode in list(_sockets.values()):
        with contextlib.suppress(OSError):
            if os.fstat(socket).st_ino == inode:  # or else it was closed, and its number used again
                os.dup2(nowhere, socket, inheritable=False)
    os.close(nowhere)
    _sockets.clear()


in_child(_drop_sockets)
