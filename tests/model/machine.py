"""The state machine: everything that can happen to the system, in any order."""

import itertools
import math
import random
import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy.orm import Session

from dostavka.operations import repairs
from tests.model.broker import MISHAPS
from tests.model.promises import HOPELESS, Fact, Model
from tests.model.system import CONTRACTS, System

MOODS = ["calm"] * 6 + ["fails once"] * 2 + ["slow", *HOPELESS]
DRAFTS = st.lists(
    st.tuples(st.sampled_from("aaabccd"), st.sampled_from("xxxyz"), st.sampled_from(MOODS)),
    min_size=1,
    max_size=6,
)
INDEX = st.integers(0, 59)
POINTS = st.integers(0, 12)
SEED = st.integers(0, 1 << 16)
with_broker = precondition(lambda self: self.has_broker)


def pick(choices, index):
    return choices[index % len(choices)]


class Machine(RuleBasedStateMachine):
    def __init__(self, site, has_broker):
        super().__init__()
        self.site, self.has_broker = site, has_broker
        self.model = Model()
        self.system = None
        self.numbers = itertools.count()
        self.open = None
        self.subscribing = False

    @initialize(claim=st.sampled_from([3, 1, 2, 8]), released=st.sampled_from([2, 1, 3]), drafts=DRAFTS)
    def start(self, claim, released, drafts):
        self.system = System(self.site, self.model, self.has_broker, claim, released)
        self.publish(drafts, "commit", 0)

    @rule(drafts=DRAFTS, ending=st.sampled_from(["commit"] * 3 + ["roll back", "stay open"]), seed=SEED)
    def publish(self, drafts, ending, seed):
        """An open transaction keeps its keys locked, as an application's row locks do."""
        locked = {fact.key for fact in self.open[1]} if self.open else set()
        facts = [Fact(next(self.numbers), *draft) for draft in drafts if draft[1] not in locked]
        session = Session(self.site.engine)
        for fact in facts:
            message = CONTRACTS[fact.type](key=fact.key, n=fact.n, mood=fact.mood)
            self.system.producer.publish(session, message, id=str(fact.n))
        if ending == "stay open" and not self.open and not self.site.is_sqlite:
            self.open = session, facts
        else:
            self.end(session, facts, ending != "roll back")
        self.mingle(seed)

    def end(self, session, facts, commit):
        with session:
            if commit:
                session.commit()
                self.model.commit(facts)

    @precondition(lambda self: self.open)
    @rule(commit=st.booleans())
    def end_the_open_transaction(self, commit):
        opened, self.open = self.open, None
        self.end(*opened, commit)

    @rule(seed=SEED)
    def mingle(self, seed):
        """Give random actors a few statements each. Most rules end with this, so that work is always in flight."""
        rng = random.Random(seed)
        for _ in range(seed and 25):
            rng.choice(self.system.actors).turn(rng.choice([1, 2, 4, math.inf, math.inf]))

    @rule(seconds=st.sampled_from([0.7, 2.0]), times=st.integers(1, 3))
    def flow(self, seconds, times):
        for _ in range(times):
            self.system.pass_time(seconds)
            for actor in self.system.actors:
                actor.turn()

    @rule(seconds=st.sampled_from([4.0, 10.0]), seed=SEED)
    def stall_everything(self, seconds, seed):
        self.system.clock.advance(seconds)
        self.mingle(seed)

    def interrupt(self, index, points, then):
        """Run until one actor has reached a point within a step. Return it and its process."""
        choices = [
            (one, actor) for one in self.system.processes for actor in one.actors if actor is not one.heart
        ]
        process, victim = pick(choices, index)
        for actor in self.system.actors:
            if actor is victim:
                break
            actor.turn()  # those upstream, so that it has something to do
        victim.turn(points, then)
        return process, victim

    @rule(index=INDEX, points=POINTS, seed=SEED)
    def crash(self, index, points, seed):
        self.system.restart(self.interrupt(index, points, "halt")[0])
        self.mingle(seed)

    @rule(index=INDEX, points=POINTS, how=st.sampled_from(["cut", "cut after"]), seed=SEED)
    def lose_a_connection(self, index, points, how, seed):
        self.interrupt(index, points, how)
        self.mingle(seed)

    @rule(index=INDEX, points=POINTS, whole_process=st.booleans())
    def freeze(self, index, points, whole_process):
        process, victim = self.interrupt(index, points, "pause")
        for actor in process.actors if whole_process else [victim]:
            actor.frozen = True

    @precondition(lambda self: any(actor.frozen for actor in self.system.actors))
    @rule(seed=SEED)
    def thaw(self, seed):
        for actor in self.system.actors:
            actor.frozen = False
        self.mingle(seed)

    @with_broker
    @rule(
        mishaps=st.lists(st.sampled_from([None, *MISHAPS]), min_size=1, max_size=3), drafts=DRAFTS, seed=SEED
    )
    def publish_to_a_failing_broker(self, mishaps, drafts, seed):
        self.system.broker.mishaps = list(mishaps)
        self.publish(drafts, "commit", seed)

    @with_broker
    @rule(index=INDEX)
    def duplicate(self, index):
        self.system.broker.repeat(index)

    @with_broker
    @rule(seed=SEED)
    def drop_the_consumers(self, seed):
        self.system.broker.disconnect()
        self.mingle(seed)

    @precondition(lambda self: not self.subscribing)
    @rule(seed=SEED)
    def subscribe_late(self, seed):
        self.subscribing = True
        relays = [process.actors[0] for process in self.system.processes if process.heart is None]
        self.model.came_mid_round = any(relay.busy for relay in relays)
        self.system.set_up("late")
        self.model.subscribed = True
        self.system.deploy("late")
        self.mingle(seed)

    @rule(index=INDEX, points=POINTS, mend=st.booleans(), seed=SEED)
    def replay(self, index, points, mend, seed):
        if not self.letters:
            return
        letter = pick(self.letters, index)
        if mend:
            self.model.mended.add(int(letter.id))
        service = self.system.services[letter.service]
        self.system.errand("replay", lambda: repairs.replay(service, [letter]), points)
        self.mingle(seed)

    @rule(index=INDEX, points=POINTS, seed=SEED)
    def discard(self, index, points, seed):
        if not self.letters:
            return
        letter = pick(self.letters, index)
        place = letter.subscription, int(letter.id)
        self.model.given_up.add(place)

        def work():
            if repairs.discard(self.system.services[letter.service], [letter]).changed:
                self.model.discarded.add(place)

        self.system.errand("discard", work, points)
        self.mingle(seed)

    @invariant()
    def the_promises_hold(self):
        self.letters = self.system.dead_letters()
        self.effects = self.system.effects()
        for letter in self.letters:
            self.model.died.add((letter.subscription, int(letter.id)))
            fact = self.model.facts.get(int(letter.id))
            assert fact, f"phantom: {letter} was never committed"
            assert letter.reason in ("crashed", "refused") or fact.mood in HOPELESS, f"innocent: {letter}"
        self.model.check(self.effects)

    def settle(self, complaint):
        """With every fault over, the system must get there by itself."""
        for _ in range(40 + 4 * len(self.model.facts)):
            self.the_promises_hold()
            if not complaint():
                return
            self.flow(2.0, 1)
        raise AssertionError(f"lost or stuck: {complaint()}; the tables hold {self.system.leftovers()}")

    def finish(self):
        if self.open:
            self.end_the_open_transaction(True)
        if self.has_broker:
            self.system.broker.mishaps = []
        self.thaw(0)

        def missing():
            dead = {(letter.subscription, int(letter.id)) for letter in self.letters}
            return self.model.missing(set(self.effects), dead)

        self.settle(missing)  # a dead letter holds back its own key and nothing else
        if not self.subscribing:
            self.subscribe_late(0)
        self.model.mended.update(self.model.facts)

        def unfinished():
            if not self.system.errands:
                for index in range(len(self.letters)):
                    self.replay(index, math.inf, True, 0)
            return self.model.missing(set(self.effects), set()) or self.system.leftovers()

        self.settle(unfinished)

    def teardown(self):
        if self.system is None:
            return
        try:
            # Hypothesis also tears down a run that has failed, or that it has abandoned half-way.
            if sys.exception() is None:
                self.finish()
        finally:
            if self.open:
                self.open[0].close()
            self.system.close()
