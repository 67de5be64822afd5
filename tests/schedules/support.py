from datetime import datetime

from dostavka import Event


class Tick(Event, type="test.tick"):
    at: datetime


def tick(at):
    return Tick(at=at)


def written(world, service):
    """The id of every message that has been committed, sent or not. A repeat shows twice."""
    rows = world.query(service, "SELECT seq, id FROM dostavka_outbox UNION SELECT seq, id FROM dostavka_sent")
    return [one.decode() if isinstance(one, bytes) else one for _, one in sorted(rows)]


def times(ids, name="tick"):
    """The occurrences of one schedule among some messages' ids, in seconds."""
    parts = [one.partition(":") for one in ids]
    return [int(datetime.fromisoformat(time).timestamp()) for schedule, _, time in parts if schedule == name]
