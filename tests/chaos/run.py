"""One chaos run: start everything, keep traffic flowing through the faults, drain, and judge."""

import contextlib
import math
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy.exc import DBAPIError

from tests.chaos import checker, faults
from tests.chaos.faults import USUAL
from tests.chaos.fleet import Fleet
from tests.chaos.site import Site

DEPLOY_SECONDS = 8


@dataclass(frozen=True)
class Plan:
    messages: int = 1_000_000
    faults: int = 1000
    seed: int = 1
    stack: str = "postgresql"
    transport: str = "rabbitmq"
    rabbitmq: str | None = "4.3"
    """The broker's release. None is the one that the other tests start."""
    nodes: int = 3
    relays: int = 3
    workers: int = 3
    writers: int = 3
    keys: int = 1000
    batch: bool = False
    kinds: tuple = USUAL
    victim: str | None = None
    stretch: float = 1.0
    """Multiplies the length of every fault."""
    ahead: int | None = None
    """How many messages the writers stay ahead of the handlers."""
    patience: float = 90.0
    """The seconds without an effect, and without a fault in force, that count as a stall."""
    sabotage: str | None = None


@dataclass
class Report:
    verdict: checker.Verdict | None = None
    struck: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    undelivered: int = 0
    """The messages left in the outbox, the broker or the inbox. They are late rather than gone."""
    seconds: float = 0.0
    longest_pause: float = 0.0
    dump: str = ""

    @property
    def passed(self):
        return not self.problems and not self.verdict.faults

    def __str__(self):
        kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(self.struck.items()))
        lines = [
            f"{self.struck.total()} faults in {self.seconds:.0f} s: {kinds}",
            f"longest time without an effect, faults included: {self.longest_pause:.1f} s",
            str(self.verdict),
            *(f"{name}, such as {found[:5]}" for name, found in self.verdict.faults.items()),
            *self.problems,
        ]
        return "\n".join([*lines, "passed"] if self.passed else [*lines, self.dump, "FAILED"])


class Halt(Exception):
    """The run cannot go on."""


def run(plan, folder, say=print, namespace=None, lent=None):
    """The logs of every process and of the faults stay in `folder`."""
    namespace = namespace or f"chaos{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        site = Site(plan, namespace, folder, cleanup, lent)
        return Run(plan, site, folder, say).complete(cleanup)


class Run:
    def __init__(self, plan, site, folder, say):
        self.plan, self.site, self.folder, self.say = plan, site, folder, say
        self.report = Report()
        self.fleet = Fleet(plan, site, folder)
        self.strikes = []
        self.effects = 0
        self._deploy_began = None
        self._over = threading.Event()
        # Writers stay ahead of the handlers, so that every stage is busy when a fault strikes.
        # In a long run they stay far ahead, or the keys of one frozen worker would hold up all the traffic.
        between_faults = plan.messages // (plan.faults + 1)
        self._ahead = plan.ahead or max(100, between_faults, plan.messages // 100)
        self._began = self._moved_at = self._excused_at = self._inspected_at = time.monotonic()

    def complete(self, cleanup):
        plan, site, report = self.plan, self.site, self.report
        site.create_tables(plan.keys)
        self.allow(0)
        cleanup.callback(self.fleet.close)
        self.fleet.start()
        cleanup.callback(self.undo_faults)
        try:
            self.wait(lambda: all(member.has_started for member in self.fleet.running), most=0, patience=120)
            self._began = self._moved_at = self._excused_at = time.monotonic()
            report.longest_pause = 0.0
            for fault in faults.schedule(plan, site.parts):
                self.strike(fault)
            self.drain()
        except Halt as halt:
            report.problems.append(str(halt))
        self.undo_faults()
        report.seconds = time.monotonic() - self._began
        report.dump = site.dump()
        self.fleet.close()
        report.verdict = checker.check(site.engines["producer"], site.engines["consumer"])
        report.undelivered = site.stored() + site.queued()
        return report

    def undo_faults(self):
        self._over.set()
        for strike in self.strikes:
            strike.join()

    def allow(self, messages):
        share = math.ceil(min(messages, self.plan.messages) / self.plan.writers)
        draft = self.folder / "quota.new"
        draft.write_text(str(share))
        draft.replace(self.folder / "quota")

    def trickle(self):
        """A deploy takes seconds, so the traffic is slowed down to last through all its steps."""
        if not any(strike.fault.kind == "deploy" for strike in self.strikes):
            return math.inf
        since, allowed_then = self._deploy_began
        between_faults = self.plan.messages / (self.plan.faults + 1)
        # Ever more slowly, so that however long the deploy takes, some traffic is left for the new workers.
        elapsed = time.monotonic() - since
        return allowed_then + between_faults * elapsed / (elapsed + DEPLOY_SECONDS)

    def strike(self, fault):
        due = time.monotonic() + (math.inf if fault.follows is None else fault.follows)
        self.wait(lambda: self.effects >= fault.after or time.monotonic() > due)

        def aimed():
            strike = faults.Strike(fault, self.victims(fault.victim), self.fleet, self.site, self._over)
            busy = [target for other in self.strikes for target in other.targets]
            return None if any(target in busy for target in strike.targets) else strike

        # While its target is under another fault, the traffic that is meant for this one is kept back.
        strike = self.wait(aimed, most=fault.after + self._ahead)
        if fault.kind == "deploy":
            self._deploy_began = time.monotonic(), self.effects + self._ahead
        self.strikes.append(strike)
        strike.start()
        self.report.struck[fault.kind] += 1
        line = (
            f"{time.monotonic() - self._began:6.1f} s {self.effects:>9,} effects"
            f"  fault {self.report.struck.total()}/{self.plan.faults}: {fault}"
        )
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%T"), line, file=log)
        self.say(line)

    def victims(self, name):
        if name == faults.LEADER:
            with contextlib.suppress(DBAPIError):
                pid = self.site.leader()
                for relay in self.fleet.relays:
                    if (process := relay.process) and process.pid == pid:
                        return [relay]
            name = "relay0"
        return [member for member in self.fleet.members if name in (member.name, faults.EVERYONE)]

    def drain(self):
        def written():
            marks = [self.folder / f"writer{index}.reached" for index in range(self.plan.writers)]
            share = self.plan.messages / self.plan.writers
            return all(mark.exists() and int(mark.read_text() or 0) >= share for mark in marks)

        def empty():
            # A repeat may still be on its way, so the counts must agree for a moment.
            calm = time.monotonic() - self._moved_at > 1 and self.effects >= self.site.committed()
            return calm and not self.site.stored() and not self.site.queued()

        self.wait(lambda: not self.strikes and written())
        if not self.fleet.handles_notes:
            self.bring_back_the_notes_handler()
        self.wait(empty)

    def bring_back_the_notes_handler(self):
        """First every other message must take effect, which shows that the kept notes hold no key."""
        self.wait(lambda: self.effects >= self.site.committed())
        self.fleet.deploy()
        self._excused_at = time.monotonic()

    def wait(self, condition, most=math.inf, patience=None):
        """Keep the traffic flowing and the processes running until the condition holds."""
        while True:
            started = time.monotonic()
            self.watch(patience or self.plan.patience)
            self.allow(min(self.effects + self._ahead, most, self.trickle()))
            if found := condition():
                return found
            # Counting a million effects takes long enough to slow the run down.
            time.sleep(min(0.02 + 10 * (time.monotonic() - started), max(0.3, self.effects / 1e6)))

    def watch(self, patience):
        now = time.monotonic()
        ended = [strike for strike in self.strikes if not strike.is_alive()]
        self.strikes = [strike for strike in self.strikes if strike not in ended]
        problems = [strike.problem for strike in ended] + [
            member.supervise() for member in self.fleet.members
        ]
        with contextlib.suppress(DBAPIError):  # the database may be down
            if (effects := self.site.effects()) != self.effects:
                self.report.longest_pause = max(self.report.longest_pause, now - self._moved_at)
                self.effects, self._moved_at = effects, now
            if now - self._inspected_at > 2:
                self._inspected_at = now
                if dead := self.site.dead_letters():
                    problems.append(f"{dead} dead letters")
        if self.strikes:
            self._excused_at = now
        if now - max(self._moved_at, self._excused_at) > patience:
            problems.append(f"stalled: no effect for {patience:.0f} s with no fault in force")
        if problem := "; ".join(filter(None, problems)):
            raise Halt(problem)
