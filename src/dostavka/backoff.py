"""Keeps track of a background job's failures: what to report, when to log, and how long to pause."""

import logging
import time

from dostavka.errors import DostavkaError, summary

log = logging.getLogger("dostavka")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_REMIND = 60.0


class Backoff:
    def __init__(self, name: str, problem: str | None = None) -> None:
        self.name = name
        self.problem = problem
        """The last failure in one line, until the job works again."""
        self._pause = 0.0
        self._logged_at = 0.0

    def failed(self, error: Exception) -> float:
        """Return the seconds to pause before the next try. A long outage is logged once a minute."""
        is_new = self.problem is None
        self.problem = summary(error)
        if is_new or time.monotonic() - self._logged_at > _REMIND:
            self._logged_at = time.monotonic()
            is_unexpected = not isinstance(error, DostavkaError)
            log.warning("%s: %s (retrying)", self.name, self.problem, exc_info=is_unexpected)
        self._pause = min(max(self._pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
        return self._pause

    def worked(self) -> None:
        if self.problem is not None:
            log.info("%s: working again", self.name)
        self.problem = None
        self._pause = 0.0
