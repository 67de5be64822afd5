"""The model: a list of committed messages, and what the promises say of their effects."""

from dataclasses import dataclass

# The late subscription shares the type a with the early one. Until it comes, c and d are unrouted.
TYPES = {"early": "ab", "late": "acd"}
LETS_KEY_GO = "b"
HOPELESS = ("always fails", "rejects")


@dataclass
class Fact:
    n: int
    type: str
    key: str
    mood: str
    before_late: bool = False


class Model:
    def __init__(self):
        self.facts = {}
        """By number, in commit order."""
        self.subscribed = False
        self.came_mid_round = False
        """A subscriber that arrives between a relay's offers of two types can get the second type first."""
        self.mended = set()
        # Each holds (subscription, n). The outbox counts as the subscription None.
        self.died = set()
        self.given_up = set()
        self.discarded = set()

    def commit(self, facts):
        for fact in facts:
            fact.before_late = not self.subscribed
            self.facts[fact.n] = fact

    def is_owed(self, name, fact):
        early = name == "late" and fact.before_late and fact.type in TYPES["early"]
        return fact.type in TYPES[name] and not early and not {(name, fact.n), (None, fact.n)} & self.given_up

    def must_precede(self, name, first, then):
        if first.key != then.key or not self.is_owed(name, first):
            return False
        if first.type == LETS_KEY_GO and (name, first.n) in self.died:
            return False
        if name == "late" and first.before_late:
            both_unrouted = then.before_late and then.type not in TYPES["early"]
            return first.type == then.type or (both_unrouted and not self.came_mid_round)
        return True

    def check(self, effects):
        """What must hold at every moment. `effects` are (subscription, n), oldest first."""
        seen = set()
        for name, n in effects:
            assert n in self.facts, f"phantom: {name} handled {n}, which was never committed"
            fact = self.facts[n]
            assert (name, n) not in seen, f"repeated: {name} handled {fact} twice"
            assert (name, n) not in self.discarded, f"{name} handled the discarded {fact}"
            assert fact.mood not in HOPELESS or n in self.mended, f"{name} kept a failed attempt at {fact}"
            for earlier in self.facts.values():
                if earlier is fact:
                    break
                assert (name, earlier.n) in seen or not self.must_precede(name, earlier, fact), (
                    f"out of order: {name} handled {fact} before {earlier}"
                )
            seen.add((name, n))

    def missing(self, effects, dead):
        """What is owed and has no dead letter of its own key to wait for. `dead` holds (subscription, n)."""
        held = {
            (name, self.facts[n].key) for name, n in dead if name is None or self.facts[n].type != LETS_KEY_GO
        }
        return [
            (name, fact)
            for name in (TYPES if self.subscribed else ["early"])
            for fact in self.facts.values()
            if self.is_owed(name, fact)
            and (name, fact.n) not in effects
            and not {(name, fact.n), (None, fact.n)} & dead
            and not {(name, fact.key), (None, fact.key)} & held
        ]
