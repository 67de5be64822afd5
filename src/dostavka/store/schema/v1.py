"""Version 1 of the tables. A released version never changes: add the next one beside it."""

from dostavka.store.schema.table import Index, Table

_MESSAGE = """
    service name NOT NULL
    id name NOT NULL
    source name
    type name NOT NULL
    message_key name
    route route
    content_type name
    correlation_id name
    causation_id name
    headers text
    body bytes NOT NULL
    command small NOT NULL DEFAULT 0
    created_at time NOT NULL DEFAULT ({now})
""".rstrip()

_BY_KEY = Index("by_key", "message_key", where="message_key IS NOT NULL")
_BY_CORRELATION = Index("by_correlation", "correlation_id", where="correlation_id IS NOT NULL")

TABLES = (
    Table("schema", "version int NOT NULL", key="version"),
    Table(
        "services",
        """
        name name NOT NULL
        declaration text NOT NULL
        relay name
        relay_until time NOT NULL DEFAULT 0
        """,
        key="name",
    ),
    Table(
        "subscriptions",
        """
        name name NOT NULL
        service name NOT NULL
        created_at time NOT NULL
        declared small NOT NULL DEFAULT 0
        gap_at time
        paused_at time
        tripped_at time
        intake name
        intake_until time NOT NULL DEFAULT 0
        revision big NOT NULL DEFAULT 0
        claims text NOT NULL
        """,
        key="name",
        hot=True,
    ),
    Table("bindings", "route route NOT NULL\nsubscription name NOT NULL", key="route, subscription"),
    Table(
        "processes",
        """
        id name NOT NULL
        service name NOT NULL
        started_at time NOT NULL
        seen_at time NOT NULL
        report text NOT NULL
        """,
        key="id",
        hot=True,
    ),
    # The key is the only full index of a queue table. Writers pay for one, and the planner has one choice.
    Table(
        "outbox",
        f"""
        seq identity
        state small NOT NULL DEFAULT 0{_MESSAGE}
        attempts int NOT NULL DEFAULT 0
        due_at time
        failed_at time
        reason name
        error text
        """,
        key="service, state, seq",
        indexes=(
            Index("parked", "message_key, service, state, seq", where="state = 3"),
            Index("unrouted", "service, route, state, seq", where="state = 4"),
        ),
        hot=True,
    ),
    Table(
        "scheduled",
        f"seq identity\ndue_at time NOT NULL{_MESSAGE}",
        key="service, due_at, seq",
        indexes=(Index("by_id", "id"),),
    ),
    Table(
        "sent",
        f"seq big NOT NULL\nat time NOT NULL DEFAULT ({{now}}){_MESSAGE}",
        key="service, at, seq",
        indexes=(Index("by_id", "id"), _BY_KEY, _BY_CORRELATION),
    ),
    Table(
        "receipts",
        """
        seq identity
        at time NOT NULL
        subscription name NOT NULL
        id name NOT NULL
        source name NOT NULL
        type name NOT NULL
        message_key name
        correlation_id name
        """,
        key="subscription, at, seq",
        indexes=(Index("identity", "id, subscription, source", unique=True), _BY_KEY, _BY_CORRELATION),
    ),
    Table(
        "inbox",
        """
        seq big NOT NULL
        received_at time NOT NULL
        state small NOT NULL
        suspicion small NOT NULL DEFAULT 0
        passed small NOT NULL DEFAULT 0
        attempts int NOT NULL DEFAULT 0
        size int NOT NULL
        subscription name NOT NULL
        id name NOT NULL
        source name NOT NULL
        type name NOT NULL
        message_key name
        body bytes NOT NULL
        properties bytes NOT NULL
        due_at time
        failed_at time
        reason name
        error text
        """,
        key="subscription, state, seq",
        indexes=(
            Index("parked", "message_key, subscription, state, seq", where="state = 3"),
            Index("due", "subscription, due_at", where="due_at IS NOT NULL"),
        ),
        hot=True,
    ),
    Table(
        "holds",
        "owner route NOT NULL\nmessage_key name NOT NULL\nseq big NOT NULL",
        key="owner, message_key, seq",
        hot=True,
    ),
    # One row for each committed group: `seq` is its highest message, `seqs` all of them as ",1,2,".
    Table(
        "handled",
        """
        subscription name NOT NULL
        at time NOT NULL
        seq big NOT NULL
        first_seq big NOT NULL
        messages int NOT NULL
        waited time NOT NULL
        seqs text NOT NULL
        """,
        key="subscription, at, seq",
    ),
    # What else happened to an inbox message: failed attempts, replays and discards.
    Table(
        "journal",
        """
        entry identity
        subscription name NOT NULL
        at time NOT NULL
        seq big NOT NULL
        attempt int NOT NULL
        event name NOT NULL
        error text
        detail text
        """,
        key="subscription, at, entry",
        indexes=(Index("by_message", "seq"),),
    ),
    Table(
        "revisions",
        """
        subscription name NOT NULL
        message_key name NOT NULL
        revision big NOT NULL
        skipped big NOT NULL DEFAULT 0
        """,
        key="subscription, message_key",
        indexes=(Index("skipping", "subscription, skipped", where="skipped > 0"),),
    ),
    # What a processor remembers of a key. The key comes first, so that no plan reads a whole subscription.
    Table(
        "states",
        """
        message_key name NOT NULL
        subscription name NOT NULL
        stage small NOT NULL
        state text
        pending text
        due big
        """,
        key="message_key, subscription, stage",
        indexes=(Index("due", "subscription, due", where="due IS NOT NULL"),),
    ),
    # The microseconds for which a processor has been caught up. `states.due` is a reading of this clock.
    Table(
        "clocks",
        "subscription name NOT NULL\nidle big NOT NULL\nchecked_at big NOT NULL",
        key="subscription",
        hot=True,
    ),
    Table(
        "late",
        """
        entry identity
        subscription name NOT NULL
        at time NOT NULL
        record text NOT NULL
        """,
        key="subscription, entry",
    ),
)
