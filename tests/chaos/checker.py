"""Compares what the writers committed with what the handlers did. It knows nothing of the library.

A row of `facts` is one committed change of an account, told in `parts` messages. Its `version` was taken
under the account's row lock, so versions are the commit order. A row of `effects` is one handled message.

A row of `notes` is a message whose handler comes and goes, and `kept_notes` has its effect. It may be overtaken
while nothing handles it, so each note counts as an account of its own.
"""

from dataclasses import dataclass, field

from sqlalchemy import text

FAULTS = ("lost", "repeated", "phantom", "out_of_order")


@dataclass
class Verdict:
    """Each fault lists its messages as (account, token, part)."""

    committed: int = 0
    effects: int = 0
    lost: list = field(default_factory=list)
    repeated: list = field(default_factory=list)
    phantom: list = field(default_factory=list)
    out_of_order: list = field(default_factory=list)

    @property
    def faults(self):
        return {name: found for name in FAULTS if (found := getattr(self, name))}

    def __str__(self):
        counts = ", ".join(f"{len(getattr(self, name)):,} {name.replace('_', ' ')}" for name in FAULTS)
        return f"{self.committed:,} committed, {self.effects:,} effects: {counts}"


def compare(facts, effects):
    """`facts` are (account, token, version, parts); `effects` are (account, token, part), oldest first."""
    places = {
        (account, token, part): (version, part)
        for account, token, version, parts in facts
        for part in range(parts)
    }
    verdict = Verdict(len(places), len(effects))
    seen, latest = set(), {}
    for effect in map(tuple, effects):
        if effect not in places:
            verdict.phantom.append(effect)
        elif effect in seen:
            verdict.repeated.append(effect)
        elif places[effect] < latest.get(effect[0], ()):
            verdict.out_of_order.append(effect)
        else:
            latest[effect[0]] = places[effect]
        seen.add(effect)
    verdict.lost = sorted(places.keys() - seen)
    return verdict


def check(producer, consumer):
    """Judge two databases, given as SQLAlchemy engines."""
    with producer.connect() as one, consumer.connect() as other:
        facts = one.execute(text("SELECT account, token, version, parts FROM facts")).all()
        facts += one.execute(text("SELECT token, 'note', 1, 1 FROM notes")).all()
        effects = other.execute(text("SELECT account, token, part FROM effects ORDER BY id")).all()
        effects += other.execute(text("SELECT token, 'note', 0 FROM kept_notes")).all()
    return compare(facts, effects)
