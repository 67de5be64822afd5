"""`forget`: erases one person from the tables of some services."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dostavka.contracts.keys import key_text
from dostavka.declarations.declaration import Declaration
from dostavka.errors import DatabaseError, summary
from dostavka.operations.common import OperationError, queue_tables, run
from dostavka.operations.persons import Match, Person
from dostavka.store import erasure, holds, inbox, steps
from dostavka.store.erasure import ERASED, FoundRow, PersonalTable
from dostavka.store.records import split_key
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_AT_ONCE = 100
_MOST_PASSES = 3
_KEYS_NAMED = 10

_OUT_OF_REACH = (
    "messages that are at the broker, or that a process is handling just now",
    "backups, delayed replicas, and what the database server keeps in its logs and free space",
    "the application's own tables, files and logs, and the systems that its handlers call",
    "services that were not named",
    "messages under other keys that do not mention this one, or whose bodies are compressed or encoded",
)
_LEADS = "rows by which unhandled messages are found again"
_DROP_OR_WAIT = "run it again once they are handled, or add --drop-unhandled"


@dataclass(frozen=True)
class ErasedRows:
    """Rows of one kind that `forget` has erased in a service, or would erase.

    Attributes:
        service: The service's name.
        what: The kind of row in words, such as "sent messages".
        count: How many there are.
    """

    service: str
    what: str
    count: int


@dataclass(frozen=True)
class KeptRows:
    """Rows of one kind that are about the person, and that `forget` leaves.

    Attributes:
        service: The service's name.
        what: The kind of row in words, such as "unhandled messages".
        count: How many there are.
        fix: How to be rid of them.
    """

    service: str
    what: str
    count: int
    fix: str


@dataclass(frozen=True)
class Erasure:
    """What `forget` has done, or in a dry run would do. It does not contain the key.

    Attributes:
        erased: What is gone.
        kept: What was found and left. The named services' tables are clean only if this is empty.
        key_spaces: The key spaces in which the key was found. None stands for contracts that have none.
        searched_text: Whether rows under other keys were searched for mentions of this one.
        out_of_reach: In words, the places that may still hold the person's data and cannot be looked into.
    """

    erased: tuple[ErasedRows, ...]
    kept: tuple[KeptRows, ...]
    key_spaces: tuple[str | None, ...]
    searched_text: bool
    out_of_reach: tuple[str, ...]


def forget(
    key: object,
    *services: Declaration,
    key_spaces: Collection[str | None] | None = None,
    key_only: bool = False,
    drop_unhandled: bool = False,
    dry_run: bool = False,
    by: str = "the application",
) -> Erasure:
    """Erase a key's messages, errors and state from these services, and the key itself.

    Receipts stay, without the key, so repeats are still turned away. It commits in small steps and cannot
    be undone. After a crash or an error, call it again for the rest. It reads each table whole.

    Args:
        key: The person's key, as their messages have it.
        *services: The producers and the subscribers. Name them in one call: only the producer's history
            tells which of a subscriber's errors belong to a message that merely mentioned the key.
        key_spaces: Match the key only in these. None among them stands for contracts without a key space.
        key_only: Leave rows of other keys that mention this one. That is always so for a key of fewer than
            6 characters or 10 digits, which could mean anything there.
        drop_unhandled: Also delete messages that are unsent, delayed, waiting or dead. They never take effect.
        dry_run: Change nothing, and report what would be erased.
        by: Who asked, for the log. The key is not logged.

    Raises:
        OperationError: The key is empty, or it is short and in use in several key spaces, where it may
            stand for different things. Nothing has been erased.
        DatabaseError: A database failed. What was erased until then stays erased.
    """
    services = tuple(dict.fromkeys(services))
    if not services:
        raise OperationError("name the services to erase from, as in forget(key, shop, billing)")
    if key is None or not (text := key_text(key)).strip():
        raise OperationError("the key is empty; give the key that the person's messages have")
    if not text.isprintable() and ("\0" in text or text != text.encode(errors="replace").decode()):
        raise OperationError("the key has a NUL or is no valid Unicode; give it as `dostavka trace` shows it")
    if isinstance(key_spaces, str):
        key_spaces = [key_spaces]
    for service in services:
        run(service, steps.collect)  # so that every result is in the table, where the search looks
    person = Person(text, services, key_spaces, key_only)
    plan = _Plan(person, services, drop_unhandled)
    seen = sorted(person.key_spaces_seen, key=lambda space: space or "")
    if key_spaces is None and len(seen) > 1 and not erasure.is_distinctive(text):
        raise OperationError(
            f"this key is in use in the key spaces {', '.join(space or '-' for space in seen)}, where it may stand"
            " for different things; choose with --key-space, once for each (- is for contracts that have none)"
        )

    erased: Counter[tuple[str, str]] = Counter()
    if dry_run:
        for task in plan.tasks:
            erased[task.service.name, task.what] += len(task.rows)
    else:
        plan = _erase(plan, erased, by)
    return Erasure(
        tuple(ErasedRows(service, what, count) for (service, what), count in erased.items() if count),
        tuple(KeptRows(service, what, count, fix) for (service, what, fix), count in plan.kept.items()),
        tuple(seen),
        person.searches_text,
        (*_OUT_OF_REACH, *_unnamed_neighbours(services)),
    )


def _unnamed_neighbours(services: Sequence[Declaration]) -> list[str]:
    named = [service.full_name for service in services]
    others = sorted({name for service in services for name in run(service, erasure.other_services, named)})
    return [f"{', '.join(others)}: in the same database, and not named"] if others else []


@dataclass(frozen=True)
class _Task:
    """One change, to be made to each of some rows."""

    service: Declaration
    what: str
    rows: list[FoundRow]
    change: Callable[[Sql, FoundRow], int]


class _Plan:
    """One search of all the tables: what to do to which rows, and what to leave."""

    def __init__(self, person: Person, services: Sequence[Declaration], drop_unhandled: bool) -> None:
        self.person = person
        self.services = services
        self.drop_unhandled = drop_unhandled
        self.tasks: list[_Task] = []
        self.kept: Counter[tuple[str, str, str]] = Counter()
        self._written: set[tuple[str, str]] = set()
        """The source and id of each of the person's messages that a producer has."""
        self._unhandled: set[tuple[str, str]] = set()
        """The same, of those that stay in an inbox."""
        self._causes: set[str] = set()
        """The ids of the messages with the person's key, whose handlers may have written others."""
        self._leads: set[str] = set()
        """Those of them that caused a message which stays. A later search finds that one only through them."""

        for service in services:
            run(service, self._find_causes, service)
        # In the direction of travel, so that a message which moves on meanwhile is found further along.
        sent = {service: run(service, self._search_producer, service) for service in services}
        inboxes = {service: run(service, self._search_inboxes, service) for service in services}
        for service, matches in sent.items():
            self._note_leads([one for one in matches if _identity(service, one) in self._unhandled])
        for service, by_queue in inboxes.items():
            for queue, unhandled in by_queue.items():
                run(service, self._search_subscription, service, queue, unhandled)
        self._plan_sent(sent)

    def _find_causes(self, sql: Sql, service: Declaration) -> None:
        self._causes |= self.person.own_message_ids(sql, erasure.SENT, service.full_name)
        for queue in _queues(sql, service):
            self._causes |= self.person.own_message_ids(sql, erasure.RECEIPTS, queue)

    def _search_producer(self, sql: Sql, service: Declaration) -> list[Match]:
        """Plans for what is unsent, the answers to commands and the schedules' errors, and returns what has been sent."""
        for table, what in ((erasure.SCHEDULED, "delayed messages"), (erasure.OUTBOX, "unsent messages")):
            unsent = self._plan_waiting(service, table, self._find_written(sql, service, table), what)
            self._written |= {_identity(service, match) for match in unsent}
            if not self.drop_unhandled:
                self._note_leads(unsent)
        sent = self._find_written(sql, service, erasure.SENT)
        self._written |= {_identity(service, match) for match in sent}

        commands = self._causes | {match.row["id"] for match in sent}
        answers = erasure.naming(sql, erasure.ANSWERS, service.full_name, "command_id", commands)
        matches = _together(self.person.find(sql, erasure.ANSWERS, service.full_name), answers)
        self._delete(service, "answers to its commands", erasure.ANSWERS, matches)

        failing = [match.row for match in self.person.find(sql, erasure.SCHEDULES, service.full_name)]
        self._add(service, "errors and tracebacks", failing, partial(_clear_error, erasure.SCHEDULES))
        return sent

    def _find_written(self, sql: Sql, service: Declaration, table: PersonalTable) -> list[Match]:
        # What the person's message caused is about them too, unless it has a key of its own. A refusal has none.
        caused = erasure.naming(sql, table, service.full_name, "causation_id", self._causes)
        keyless = [row for row in caused if row["message_key"] is None]
        return _together(self.person.find(sql, table, service.full_name), keyless)

    def _note_leads(self, staying: list[Match]) -> None:
        self._leads |= {one.row["causation_id"] for one in staying if one.row["message_key"] is None}

    def _search_inboxes(self, sql: Sql, service: Declaration) -> dict[str, list[Match]]:
        """Plans for the person's unhandled messages, and returns them for each subscription."""
        found = {}
        for queue in _queues(sql, service):
            by_id = erasure.naming(sql, erasure.INBOX, queue, "id", {id for _, id in self._written})
            written = [row for row in by_id if (row["source"], row["id"]) in self._written]
            matches = _together(self.person.find(sql, erasure.INBOX, queue), written)
            found[queue] = self._plan_waiting(service, erasure.INBOX, matches, "unhandled messages")
            if not self.drop_unhandled:
                self._unhandled |= {_identity(service, match) for match in found[queue]}
        return found

    def _plan_waiting(
        self, service: Declaration, table: PersonalTable, matches: list[Match], what: str
    ) -> list[Match]:
        """Plans for rows that have yet to take effect, and returns those that are the person's messages."""
        # Somebody else's message can fail with an error that names the person, as in a batch.
        only_errors = [match.row for match in matches if match.mentions == {"error"}]
        self._add(service, "errors and tracebacks", only_errors, partial(_clear_error, table))
        messages = [match for match in matches if match.mentions != {"error"}]
        if not self.drop_unhandled:
            self._keep(service, what, len(messages), _DROP_OR_WAIT)
        elif table is erasure.INBOX:
            self._add(service, what, [match.row for match in messages], _drop_received)
        else:
            self._delete(service, what, table, messages)
        return messages

    def _plan_sent(self, sent: dict[Declaration, list[Match]]) -> None:
        """The history goes last. After an interruption, it leads to the other rows again."""
        for service, matches in sent.items():
            others = [one for one in matches if not one.is_own]
            done = [one for one in others if _identity(service, one) not in self._unhandled]
            self._delete(service, "sent messages that mention it or answer it", erasure.SENT, done)
            self._keep(service, _LEADS, len(others) - len(done), _DROP_OR_WAIT)
        for service, matches in sent.items():
            own = self._without_leads(service, [one for one in matches if one.is_own])
            self._delete(service, "sent messages", erasure.SENT, own)

    def _without_leads(self, service: Declaration, matches: list[Match]) -> list[Match]:
        others = [match for match in matches if match.row["id"] not in self._leads]
        self._keep(service, _LEADS, len(matches) - len(others), _DROP_OR_WAIT)
        return others

    def _search_subscription(
        self, sql: Sql, service: Declaration, queue: str, unhandled: list[Match]
    ) -> None:
        staying = [] if self.drop_unhandled else unhandled
        self._search_state(sql, service, queue, is_in_use=any(match.is_own for match in staying))
        self._search_history(sql, service, queue, unhandled, {match.row["seq"] for match in staying})

    def _search_state(self, sql: Sql, service: Declaration, queue: str, is_in_use: bool) -> None:
        for table, what in ((erasure.STATES, "processor states"), (erasure.REVISIONS, "revision numbers")):
            matches = self.person.find(sql, table, queue)
            own = [match for match in matches if match.is_own]
            if is_in_use:  # the messages that stay would come to a wrong result without it
                self._keep(service, f"{what} that unhandled messages need", len(own), _DROP_OR_WAIT)
            else:
                self._delete(service, what, table, own)
            if others := [split_key(one.row["message_key"])[0] for one in matches if not one.is_own]:
                keys = ", ".join(
                    key.replace(self.person.key, "KEY") for key in sorted(set(others))[:_KEYS_NAMED]
                )
                fix = f"they hold other data too; let them expire, or forget their keys: {keys}"
                self._keep(service, f"{what} of other keys that mention it", len(others), fix)
        self._delete(service, "late events", erasure.LATE, self.person.find(sql, erasure.LATE, queue))

    def _search_history(
        self, sql: Sql, service: Declaration, queue: str, unhandled: list[Match], staying: set[int]
    ) -> None:
        """Plans for errors and receipts, except those of the messages whose numbers are in `staying`."""
        receipts = [
            one for one in self.person.find(sql, erasure.RECEIPTS, queue) if one.row["seq"] not in staying
        ]
        # A receipt has no body, so only the producer knows that its message mentioned the person.
        by_id = erasure.receipts_of(sql, queue, sorted({message_id for _, message_id in self._written}))
        seqs = {row["seq"] for row in by_id if (row["source"], row["id"]) in self._written}
        seqs |= {match.row["seq"] for match in (*receipts, *unhandled)}
        dropped = {one.row["seq"] for one in unhandled} - staying
        self._search_steps(sql, service, queue, seqs, dropped)

        errors = erasure.errors_of(sql, queue, sorted(seqs))
        errors += [match.row for match in self.person.find(sql, erasure.JOURNAL, queue)]
        entries = {row["entry"]: row for row in errors if row["seq"] not in staying}
        clear = partial(_clear_error, erasure.JOURNAL)
        self._add(service, "errors and tracebacks", list(entries.values()), clear)
        orphans = erasure.orphaned_errors(sql, queue, service.retention.receipts)
        orphans = [row for row in orphans if row["entry"] not in entries]
        self._add(service, "errors of expired messages, whoever's they were", orphans, clear)

        for match in self._without_leads(service, receipts):
            if changes := self._receipt_changes(match):
                self._add(service, "keys in receipts", [match.row], partial(_change_receipt, changes))
            names = [changes.get("id") or match.row["id"], match.row["source"]]
            if any(map(self.person.is_mentioned_in, names)):
                fix = "they turn repeats away, and expire with Retention(receipts=)"
                self._keep(service, "receipts of other keys whose ids mention it", 1, fix)

    def _search_steps(
        self, sql: Sql, service: Declaration, queue: str, seqs: set[int], dropped: set[int]
    ) -> None:
        """Plans for the steps of the messages with these numbers, and for any others that mention the key."""
        found = erasure.steps_of(sql, queue, sorted(seqs))
        found += [
            one.row for one in self.person.find(sql, erasure.STEPS, queue) if one.row["seq"] not in seqs
        ]
        # Without its results, a message that has yet to be handled would make its calls again.
        staying = {
            seq for seq in {row["seq"] for row in found} - dropped if erasure.is_unhandled(sql, queue, seq)
        }
        done = [Match(row, is_own=True) for row in found if row["seq"] not in staying]
        self._delete(service, "results of steps", erasure.STEPS, done)
        fix = "run it again once they are handled or discarded"
        self._keep(service, "results of steps that unhandled messages need", len(found) - len(done), fix)

    def _receipt_changes(self, match: Match) -> dict[str, str | None]:
        columns = {"message_key", "correlation_id"}
        changes: dict[str, str | None] = dict.fromkeys(
            sorted(columns if match.is_own else columns & match.mentions)
        )
        if "message_key" in changes and erasure.id_reveals_key(match.row["id"], match.row["message_key"]):
            changes["id"] = erasure.erased_id(match.row["id"])
        return changes

    def _add(
        self, service: Declaration, what: str, rows: list[FoundRow], change: Callable[[Sql, FoundRow], int]
    ) -> None:
        if rows:
            self.tasks.append(_Task(service, what, rows, change))

    def _delete(self, service: Declaration, what: str, table: PersonalTable, matches: list[Match]) -> None:
        self._add(
            service, what, [one.row for one in matches], lambda sql, row: erasure.delete(sql, table, row)
        )

    def _keep(self, service: Declaration, what: str, count: int, fix: str) -> None:
        if count:
            self.kept[service.name, what, fix] += count


def _queues(sql: Sql, service: Declaration) -> list[str]:
    """The full names of a service's subscriptions, even of those whose handlers are gone."""
    return [queue_table.name for name, queue_table in queue_tables(sql, service).items() if name is not None]


def _together(matches: list[Match], linked: list[FoundRow]) -> list[Match]:
    """The matches, and the rows that a message id links to the person, each once."""
    by_number = {match.row["seq"]: match for match in matches}
    for row in linked:
        match = by_number.get(row["seq"], Match(row, is_own=False))
        by_number[row["seq"]] = replace(match, mentions=match.mentions | {"id"})
    return list(by_number.values())


def _identity(service: Declaration, match: Match) -> tuple[str, str]:
    """A message's source and id. A producer leaves the source empty when it is its own name."""
    source = match.row["source"]
    return service.stored_name if source is None else source, match.row["id"]


def _clear_error(table: PersonalTable, sql: Sql, row: FoundRow) -> int:
    traceback = {"detail": None} if table is erasure.JOURNAL else {}
    return erasure.overwrite(sql, table, row, {"error": ERASED, **traceback})


def _drop_received(sql: Sql, row: FoundRow) -> int:
    """An attempt that is running cannot commit once the row is gone."""
    if dropped := erasure.delete(sql, erasure.INBOX, row):
        inbox.note(sql, row["subscription"], row["seq"], 0, "discarded")
    return dropped


def _change_receipt(changes: dict[str, str | None], sql: Sql, row: FoundRow) -> int:
    if "id" in changes:
        erasure.lock_receipts(sql, row["subscription"])
    return erasure.overwrite(sql, erasure.RECEIPTS, row, changes)


def _erase(plan: _Plan, erased: Counter[tuple[str, str]], by: str) -> _Plan:
    """Carry a plan out, and count what goes in `erased`. Returns the last search, which tells what is left."""
    names = ", ".join(service.full_name for service in plan.services)
    try:
        # The services keep running, so a message may have moved on since it was found. Only a search
        # that finds nothing to do shows that the work is done.
        for _ in range(_MOST_PASSES):
            for task in plan.tasks:
                for count in _carry_out(task):
                    erased[task.service.name, task.what] += count
            for service in plan.services:
                run(service, _release_keys, service)
            if not plan.tasks:
                break
            plan = _Plan(plan.person, plan.services, plan.drop_unhandled)
    except DatabaseError as error:
        log.warning("%s: %s erased %d rows of a key, and was stopped by an error", names, by, erased.total())
        raise DatabaseError(
            f"Erased {erased.total():,} rows, and then the database failed: {summary(error)}; repeat it for the rest"
        ) from error
    for task in plan.tasks:
        fix = "new messages keep coming; stop what sends them, and run it again"
        plan.kept[task.service.name, task.what, fix] += len(task.rows)
    log.info("%s: %s erased %d rows of a key, and left %d", names, by, erased.total(), plan.kept.total())
    return plan


def _carry_out(task: _Task) -> Iterator[int]:
    """Yields how many rows each transaction changed. They are small, so that no lock is held for long."""

    def change(sql: Sql, rows: list[FoundRow]) -> int:
        with sql.transaction():
            return sum(task.change(sql, row) for row in rows)

    connection = task.service.database.connection()
    for start in range(0, len(task.rows), _AT_ONCE):
        yield connection.run(change, task.rows[start : start + _AT_ONCE])


def _release_keys(sql: Sql, service: Declaration) -> None:
    """A hold has its key in it, and outlasts its message until it is lifted."""
    for name, queue_table in queue_tables(sql, service).items():
        if holds.release(sql, queue_table):
            service.wakeups.signal(
                service.database, service.relay_signal if name is None else queue_table.name
            )
