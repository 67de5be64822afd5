"""`doctor`: checks a service's surroundings against its declaration, and changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from dostavka import bindings
from dostavka.declarations.declaration import Declaration
from dostavka.errors import BrokerUnavailable, DatabaseError, DostavkaError, SchemaError, summary
from dostavka.operations.backlogs import Status, status
from dostavka.operations.common import Question, command, run, short_name, span
from dostavka.operations.orphans import leftovers
from dostavka.store import migrations, outbox
from dostavka.store.records import split_route
from dostavka.transports.port import Broker, Queue


@dataclass(frozen=True)
class Finding:
    """The result of one of `doctor`'s checks.

    Attributes:
        check: What was looked at, such as "database", "bindings" or "workers".
        level: An error stops messages now or may have lost some. A warning may be as intended.
        text: What was found.
        fix: What to do about it. None if all is well.
    """

    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str | None = None


def doctor(
    service: Declaration, *, old_transaction: float = 60.0, broker_timeout: float = 10.0
) -> list[Finding]:
    """Check a service's database, broker and processes against its declaration. Changes nothing.

    A server that is down is a finding like any other, and raises nothing.

    Args:
        service: The service. It need not be running.
        old_transaction: The seconds after which an open transaction is reported.
        broker_timeout: The seconds that the broker gets for each question.
    """
    findings: list[Finding] = []
    try:
        report = status(service, broker_timeout=None)
        findings.append(Finding("database", "ok", f"connected to {service.database}"))
        findings.append(Finding("schema", "ok", f"the tables are at version {len(migrations.STEPS)}"))
        findings += [
            *_bindings(service),
            *_work(report),
            *_schedules(report),
            *_leftovers(service, broker_timeout),
            *_nacked_routes(service),
            *_transactions(service, old_transaction),
        ]
    except SchemaError as error:
        findings.append(_failed("schema", error, command("setup")))
    except DatabaseError as error:
        findings.append(_failed("database", error, "check the URL, the server and the user's rights"))
    if service.broker is not None:
        try:
            findings.extend(_broker(service, service.broker, broker_timeout))
        except BrokerUnavailable as error:
            findings.append(_failed("broker", error, "check the URL and the server"))
    return findings


def _failed(check: str, error: DostavkaError, otherwise: str) -> Finding:
    """The library's errors give the cause, a semicolon and the fix."""
    cause, found, fix = summary(error).rpartition("; ")
    return Finding(check, "error", cause, fix) if found else Finding(check, "error", fix, otherwise)


def _bindings(service: Declaration) -> Iterator[Finding]:
    wanted, made = bindings.wanted(service), run(service, bindings.recorded, service)
    retiring = run(service, bindings.retiring, service)
    for bound in sorted(wanted | made):
        name, key = short_name(service, bound.subscription), bound.routing_key
        if bound not in made:
            yield Finding(
                "bindings", "error", f"{name} handles {key} but is not bound to it", command("setup")
            )
        elif bound in retiring and bound in wanted:
            text = f"{name} handles {key}, but a setup by other code has marked that binding as retiring"
            yield Finding("bindings", "warning", text, command("setup"))
        elif bound in retiring:
            text = f"{name} no longer handles {key}; its messages are kept as dead letters"
            fix = "discard them; the binding goes by itself after the retention period"
            yield Finding("bindings", "warning", text, fix)
        elif bound not in wanted:
            text = f"{name} has a stale binding to {key}, which it does not handle"
            yield Finding("bindings", "warning", text, command("setup"))
    if wanted and wanted == made and not wanted & retiring:
        yield Finding("bindings", "ok", "those that setup made match the handlers")


def _leftovers(service: Declaration, broker_timeout: float) -> Iterator[Finding]:
    for one in leftovers(service, broker_timeout=broker_timeout):
        # Another service may only have been stopped.
        is_stranded = one.kind == "subscription" and one.has_messages
        yield Finding("leftovers", "error" if is_stranded else "warning", one.text, one.fix)


def _nacked_routes(service: Declaration) -> Iterator[Finding]:
    oldest = run(service, outbox.waiting, service.full_name, 0, 1000)
    for route in sorted({row.route for row in oldest}):
        text = f"the broker nacks messages for {split_route(route)[1]}, so they and their keys wait in the outbox"
        fix = "a queue that is bound to it is full or unavailable: drain it, or raise its max-length"
        yield Finding("routes", "error", text, fix)


def _work(report: Status) -> Iterator[Finding]:
    if report.outbox.processes:
        yield Finding("relay", "ok", "a relay is running")
    else:
        text = f"no relay is running; {report.outbox.backlog:,} waiting"
        yield Finding("relay", "error" if report.outbox.backlog else "warning", text, command("run"))
    if report.outbox.unrouted:
        text = f"no subscription takes {report.outbox.unrouted:,} of its messages"
        yield Finding("unrouted", "warning", text, "dostavka setup SUBSCRIBER_APP")
    for one in report.subscriptions:
        if one.processes and one.stalled_for:
            text = f"{one.name} is stalled: it has work, and has finished none for {span(one.stalled_for)}"
            fix = "look for a handler that hangs, waits for a lock or keeps failing; or raise stalled_after="
            yield Finding("workers", "error", text, fix)
        elif one.processes:
            yield Finding("workers", "ok", f"{one.name} is running")
        elif one.declared:
            text = f"no process is running {one.name}; {one.backlog:,} waiting in its inbox"
            yield Finding("workers", "error" if one.backlog else "warning", text, command("run"))
        if one.waiting_advice:
            cause, _, fix = one.waiting_advice.partition("; ")
            yield Finding("waiting", "error", cause, fix)
        if one.paused_at:
            yield Finding("workers", "warning", f"{one.name} is paused", command("resume", one.name))
        if one.tripped_at:
            text = f"{one.name} is waiting for a dependency"
            yield Finding(
                "workers", "error", text, "restore what its handlers call; its log has their errors"
            )
        if one.gap_advice:
            cause, _, fix = one.gap_advice.partition("; ")
            yield Finding(
                "gap", "error", cause, f"{fix}, then `{command('resume', one.name, '--gap-filled')}`"
            )
    if dead := report.outbox.dead + sum(one.dead for one in report.subscriptions):
        yield Finding("dead letters", "warning", f"{dead:,} to replay or discard", command("dead list"))
    for process in report.processes:
        who = f"the process {process.pid} on {process.host}"
        if not process.live:
            text = f"{who} has been silent for {span(process.silence)}"
            yield Finding(
                "processes", "warning", text, "end it if it is frozen; a running one takes its work"
            )
        for part, problem in process.problems.items() if process.live else ():
            yield Finding("processes", "error", f"{who}, {part}: {problem}", "see its log; it keeps trying")


def _schedules(report: Status) -> Iterator[Finding]:
    for one in report.schedules:
        if one.problem is None:
            if one.running:
                yield Finding("schedules", "ok", f"the schedule {one.name} is running")
        elif one.failed:
            yield Finding(
                "schedules", "error", one.problem, "correct its function, which is called again by itself"
            )
        else:
            fix = "see its processes' logs" if one.running else command("run")
            yield Finding("schedules", "error" if one.overdue else "warning", one.problem, fix)


def _transactions(service: Declaration, seconds: float) -> Iterator[Finding]:
    try:
        oldest = run(service, lambda sql: sql.dialect.open_transactions(sql))
    except DatabaseError as error:
        text = f"open transactions cannot be listed: {summary(error)}"
        yield Finding(
            "transactions", "warning", text, "grant PROCESS (MySQL) or pg_read_all_stats (PostgreSQL)"
        )
        return
    if oldest is None:
        return
    old = [(connection, age, end) for connection, age, end in oldest if age >= seconds]
    for connection, age, end in old:
        text = (
            f"connection {connection} has had a transaction open for {span(age)};"
            " deleted rows pile up behind it and slow the queues"
        )
        yield Finding("transactions", "warning", text, f"have it commit, or end it with `{end}`")
    if not old:
        yield Finding("transactions", "ok", f"none has been open for more than {span(seconds)}")


def _broker(service: Declaration, broker: Broker, timeout: float) -> Iterator[Finding]:
    try:
        if alarm := Question(broker.alarm, timeout).answer():
            fix = "free the broker's memory or disk; messages wait in the outbox meanwhile"
            yield Finding("broker", "error", f"an alarm blocks publishers: {alarm}", fix)
        else:
            yield Finding("broker", "ok", f"connected to {broker}, with no alarm")
    except BrokerUnavailable:
        raise
    except DostavkaError as error:
        yield _failed("broker", error, "check the user's permissions")
    queues: list[Queue | None] = [one.queue for one in service.handled]
    for queue in queues or [None]:
        try:
            Question(partial(broker.verify, queue), timeout).answer()
            if queue is None:
                continue
            state = Question(partial(broker.inspect, queue.name), timeout).answer()
        except BrokerUnavailable:
            raise
        except DostavkaError as error:
            yield _failed("topology", error, command("setup"))
            continue
        if state is None:
            fix = command("setup") if queue.owned else "have its owner create it, or correct the name"
            yield Finding("topology", "error", f"the queue {queue.name} does not exist", fix)
        elif not state.consumers:
            text = f"the queue {queue.name} has no consumer; {state.messages:,} waiting"
            yield Finding("consumers", "error" if state.messages else "warning", text, command("run"))
        else:
            yield Finding("consumers", "ok", f"the queue {queue.name} is as declared, and has a consumer")
