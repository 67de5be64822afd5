"""Lets a message that may have killed its process run with no other handler, so that blame is certain."""

import threading


class Floor:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._present: set[object] = set()
        self._soloists: list[object] = []

    def enter(self, who: object, alone: bool) -> None:
        with self._changed:
            if alone:
                self._soloists.append(who)
                self._changed.wait_for(lambda: not self._present and self._soloists[0] is who)
            elif self._soloists:
                self._changed.wait_for(lambda: not self._soloists)
            self._present.add(who)

    def leave(self, who: object) -> None:
        with self._changed:
            self._present.discard(who)
            if self._soloists:
                if who in self._soloists:
                    self._soloists.remove(who)
                self._changed.notify_all()


FLOOR = Floor()
"""One for the process, since a crash takes every subscription and service in it."""
