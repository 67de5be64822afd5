"""The faults: a seeded schedule, and how each one is done and undone."""

import contextlib
import random
import signal
import threading
from dataclasses import dataclass

from sqlalchemy.exc import DBAPIError

from tests.chaos.fleet import MOST_WORKERS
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
    "promote-standby": (3, 0.2, 2),  # the length is that of the stall in replication before the primary dies
    "deploy": (4, 0, 0),
    "scale": (4, 0, 0),
    # These wait for their victim to publish, so they suit only a run with one relay.
    "unsent-broker": (1, 0, 0),
    "unconfirmed-broker": (1, 0, 0),
}
USUAL = tuple(kind for kind in KINDS if kind not in ("unsent-broker", "unconfirmed-broker"))
SHORT = tuple(kind for kind in USUAL if not kind.startswith("long-"))
LEADER, EVERYONE = "the leading relay", "everyone"
# How the AMQP methods begin.
BASIC_PUBLISH, BASIC_ACK = b"\x00\x3c\x00\x28", b"\x00\x3c\x00\x50"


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
    node: int | None
    """The broker's node that a crash kills, or None for all of them."""
    workers: int
    """How many workers run once it is over."""
    old_setup_at: float
    """How far a deploy has come when the old release runs its `setup`."""

    def __str__(self):
        detail = {
            "crash-broker": " on every node" if self.node is None else f" on node {self.node}",
            "crash-database": "",
            "promote-standby": "",
            "deploy": f" with an old setup at {self.old_setup_at:.0%}",
            "scale": f" to {self.workers}",
        }.get(self.kind, f" {self.victim}")
        return self.kind + detail + (f" for {self.seconds:.1f} s" if self.seconds else "")


def schedule(plan, parts):
    """Every kind that a site with these parts allows comes once before any comes again."""
    rng = random.Random(plan.seed)
    absent = {"database", "broker", "standby"} - set(parts)
    kinds = [kind for kind in plan.kinds if kind.rpartition("-")[2] not in absent]
    deck = rng.sample(kinds, len(kinds))[: plan.faults]
    deck += rng.choices(kinds, [KINDS[kind][0] for kind in kinds], k=plan.faults - len(deck))
    rng.shuffle(deck)
    faults, workers = [], plan.workers
    for index, kind in enumerate(deck):
        if kind == "scale":
            workers = rng.choice(sorted({1, rng.randint(1, MOST_WORKERS), MOST_WORKERS} - {workers}))
        victims = [LEADER, LEADER, f"relay{rng.randrange(plan.relays)}"]
        victims += [f"worker{rng.randrange(workers)}" for _ in range(4)]
        if not kind.endswith("broker") and not kind.startswith("long-") and kind != "terminate":
            victims.append(f"writer{rng.randrange(plan.writers)}")
        if kind.startswith(("cut", "silence", "mute")):
            victims += [EVERYONE] * 3
        faults.append(
            Fault(
                kind=kind,
                victim=plan.victim or rng.choice(victims),
                seconds=rng.uniform(*KINDS[kind][1:]) * plan.stretch,
                after=int(plan.messages * (index + rng.uniform(0.2, 1)) / (len(deck) + 1)),
                follows=rng.uniform(0, 2) * plan.stretch if index and rng.random() < 0.2 else None,
                heals=kind.startswith(("silence", "long-silence")) and rng.random() < 0.5,
                node=rng.choice([*range(plan.nodes), None]),
                workers=workers,
                old_setup_at=rng.choice([0, 0.5, 1]),
            )
        )
    return faults


class Strike(threading.Thread):
    """One fault, from its start until it is undone. Two strikes at once never share a target."""

    def __init__(self, fault, victims, fleet, site, over):
        super().__init__(name=str(fault), daemon=True)
        self.fault = fault
        self.problem = None
        self._fleet, self._site, self._over = fleet, site, over
        self._action, _, server = fault.kind.removeprefix("long-").partition("-")
        if self._action == "crash":
            self.targets = [site.servers[server]]
        elif self._action == "promote":
            self.targets = [site.servers["database"]]
        elif self._action in ("deploy", "scale"):
            self.targets = fleet.workers
        elif server:
            self.targets = [proxy for member in victims for proxy in member.proxies[server]]
        else:
            self.targets = victims

    def run(self):
        try:
            getattr(self, f"_{self._action}")()
        except Exception as error:
            self.problem = f"the fault '{self.fault}' went wrong: {error}"

    def _each(self, method, *arguments):
        for target in self.targets:
            getattr(target, method)(*arguments)

    def _last(self):
        self._over.wait(self.fault.seconds)

    def _kill(self):
        self._each("restart", signal.SIGKILL)

    def _terminate(self):
        self._each("restart", signal.SIGTERM)

    def _freeze(self):
        self._each("signal", signal.SIGSTOP)
        self._last()
        self._each("signal", signal.SIGCONT)

    def _crash(self):
        [server] = self.targets
        is_one_node = self.fault.kind == "crash-broker" and self.fault.node is not None
        (server.nodes[self.fault.node] if is_one_node else server).crash()
        self._last()
        server.start()

    def _promote(self):
        [pair] = self.targets
        pair.stall_replication()
        self._last()
        pair.fail_over()
        self._site.follow_the_primary()
        pair.start()

    def _deploy(self):
        def no_key_is_held():
            with contextlib.suppress(DBAPIError):  # the database may be down
                return self._over.is_set() or not self._site.keys_held_by_notes()

        self._fleet.deploy(self.fault.old_setup_at)
        until(no_key_is_held, 120, "notes that nothing handles still hold their keys")

    def _scale(self):
        self._fleet.scale(self.fault.workers)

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

    def _mute(self):
        self._silence("swallow_replies")

    def _unsent(self):
        self._lose(BASIC_PUBLISH)

    def _unconfirmed(self):
        self._lose(BASIC_ACK)

    def _lose(self, method):
        """Cut the connection that next carries this method, so that something is lost whatever the timing."""
        for proxy in self.targets:
            proxy.fatal = method
        until(lambda: self._over.is_set() or not all(proxy.fatal for proxy in self.targets), 120)
