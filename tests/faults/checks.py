"""Steps and questions that many fault tests share."""

from dostavka.store import registry
from tests.waiting import until


def nudge(runtime):
    """Spare the test the wait for the next poll."""
    for dispatcher in runtime.engine.dispatchers:
        dispatcher.hurry(sweep=True)


def pause(service, paused=True):
    for subscription in service.handled:
        service.database.connection().run(registry.set_paused, subscription.queue_name, paused)


def start_on_backlog(world, service, events):
    """Have a service send itself events, and let its handlers start once all are in the inbox."""
    service.setup()
    pause(service)
    world.publish(service, *events)
    runtime = world.start(service)
    until(lambda: world.count(service, "inbox") == len(events) * len(service.handled), 60)
    pause(service, False)
    nudge(runtime)
    return runtime


def drained(world, service, table="inbox", timeout=60):
    until(lambda: world.count(service, table) == 0, timeout, f"the {table} of {service.name} is not empty")


def blamed(world, service):
    """The key of each failed attempt, in order."""
    statement = (
        "SELECT r.message_key FROM dostavka_journal j JOIN dostavka_receipts r ON r.seq = j.seq"
        " WHERE j.attempt > 0 ORDER BY j.entry"
    )
    return [key for (key,) in world.query(service, statement)]


def age_the_dead(world, service):
    """Skip the seconds for which a killed process is still thought to live."""
    world.query(service, "UPDATE dostavka_processes SET seen_at = seen_at - 10")
    world.query(service, "UPDATE dostavka_services SET relay_until = 0")


def problems(runtime):
    return " ".join(f"{part}: {problem}" for part, problem in runtime.health().problems.items())
