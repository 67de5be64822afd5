"""The faults: a seeded schedule, and how each one is done and undone."""

import random
import signal
import threading
from dataclasses import dataclass

from tests.waiting import until

# Each kind's share of the schedule, and the range of its length in seconds.
KINDS = {
    "kill": (24, 0, 0),
    "terminate": (4, 0, 0),
    "freeze": (14, 0.2, 6),
    "long-freeze": (4, 35, 45),  # past every limit: the others must end its transactions
    "crash-database": (6, 0, 2),
    "crash-broker": (5, 0, 2),
    "cut-database": (10, 0, 1),
    "cut-broker": (8, 0, 1),
    "silence-database": (7, 0.5, 6),
    "silence-broker": (6, 0.5, 6),
    "long-silence-database": (1, 35, 45),
    "long-silence-broker": (1, 35, 45),
    "mute-database": (5, 0.5, 3),  # requests arrive and replies do not, so a commit's outcome is unknown
    "mute-broker": (5, 0.5, 3),
}
# These two always lose something, however the processes are timed: the AMQP method with this number.
LOSSES = {"unsent-broker": b"\x00\x3c\x00\x28", "unconfirmed-broker": b"\x00\x3c\x00\x50"}
SHORT = tuple(kind for kind in KINDS if not kind.startswith("long-"))
LEADER, EVERYONE = "the leading relay", "everyone"


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: str
    seconds: float
    after: int
    """How many messages have taken effect when it strikes."""
    follows: float | None
    """Or else it strikes this many seconds after the fault before it, so that the two overlap."""
    heals: bool
    """Whether a connection that went silent delivers its bytes in the end, or is cut."""

    def __str__(self):
        victim = "" if self.kind.startswith("crash") else f" {self.victim}"
        return self.kind + victim + (f" for {self.seconds:.1f} s" if self.seconds else "")


def schedule(plan, servers):
    """Every kind that these servers allow comes once before any comes again."""
    rng = random.Random(plan.seed)
    absent = {"database", "broker"} - set(servers)
    kinds = [kind for kind in plan.kinds if kind.rpartition("-")[2] not in absent]
    deck = rng.sample(kinds, len(kinds))[: plan.faults]
    shares = KINDS | dict.fromkeys(LOSSES, (1, 0, 0))
    deck += rng.choices(kinds, [shares[kind][0] for kind in kinds], k=plan.faults - len(deck))
    rng.shuffle(deck)
    faults = []
    for index, kind in enumerate(deck):
        victims = [LEADER, LEADER, f"relay{rng.randrange(plan.relays)}"]
        victims += [f"worker{rng.randrange(plan.workers)}" for _ in range(4)]
        if not kind.endswith("broker") and not kind.startswith("long-") and kind != "terminate":
            victims.append(f"writer{rng.randrange(plan.writers)}")
        if kind.startswith(("cut", "silence", "mute")):
            victims += [EVERYONE] * 3
        faults.append(
            Fault(
                kind,
                plan.victim or rng.choice(victims),
                rng.uniform(*shares[kind][1:]) * plan.stretch,
                int(plan.messages * (index + rng.uniform(0.2, 1)) / (len(deck) + 1)),
                rng.uniform(0, 2) * plan.stretch if index and rng.random() < 0.2 else None,
                kind.startswith(("silence", "long-silence")) and rng.random() < 0.5,
            )
        )
    return faults


class Strike(threading.Thread):
    """One fault, from its start until it is undone. Two strikes at once never share a target."""

    def __init__(self, fault, members, servers, over):
        super().__init__(name=str(fault), daemon=True)
        self.fault = fault
        self.problem = None
        self._over = over
        self._action, _, server = fault.kind.removeprefix("long-").partition("-")
        if self._action == "crash":
            self.targets = [servers[server]]
        else:
            self.targets = [member.proxies[server] if server else member for member in members]

    def run(self):
        try:
            self._lose() if self.fault.kind in LOSSES else getattr(self, f"_{self._action}")()
        except Exception as error:
            self.problem = f"the fault '{self.fault}' went wrong: {error}"

    def _each(self, method, *arguments):
        return [getattr(target, method)(*arguments) for target in self.targets]

    def _last(self):
        self._over.wait(self.fault.seconds)

    def _kill(self):
        self._each("restart", signal.SIGKILL)

    def _terminate(self):
        if not all(self._each("restart", signal.SIGTERM)):
            raise RuntimeError("it was still running a minute after SIGTERM")

    def _freeze(self):
        self._each("signal", signal.SIGSTOP)
        self._last()
        self._each("signal", signal.SIGCONT)

    def _crash(self):
        self._each("crash")
        self._last()
        self._each("start")

    def _cut(self):
        self._each("refuse")
        self._each("cut")
        self._last()
        self._each("heal")

    def _silence(self, how="silence"):
        self._each(how)
        self._last()
        if not self.fault.heals:
            self._each("cut")
        self._each("heal")

    def _lose(self):
        for proxy in self.targets:
            proxy.fatal = LOSSES[self.fault.kind]
        until(lambda: self._over.is_set() or not any(proxy.fatal for proxy in self.targets), 120)

    def _mute(self):
        self._silence("swallow_replies")
