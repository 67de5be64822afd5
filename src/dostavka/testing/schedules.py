"""Schedules under the harness."""

from dostavka.declarations.schedule import Schedule
from dostavka.publishing.drafts import Draft
from dostavka.publishing.schedules import Timetable, build, message_id
from dostavka.service import Service
from dostavka.store.database import LibraryConnection
from dostavka.testing.recorder import Recorder


class HarnessTimetable(Timetable):
    """Calls the functions on the test's own thread, with no time limit, and reports their errors to the test."""

    def __init__(self, service: Service, connection: LibraryConnection, recorder: Recorder) -> None:
        super().__init__(service, connection, live_reports=list)
        self._witness = recorder

    def fire_all_due(self) -> None:
        while self.step() == 0:
            pass

    def _build(self, schedule: Schedule, occurrence: int) -> Draft:
        id = message_id(schedule.name, occurrence)
        try:
            return build(self._service, schedule, occurrence, id)
        except Exception as error:
            self._witness.schedule_failed(schedule.name, id, error)
            raise
