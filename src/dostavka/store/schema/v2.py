"""What version 2 adds to the tables.

It changes nothing that version 1 writes, so plain SQL and older releases can go on publishing. The
columns `claims`, `revision` and `tripped_at` of `subscriptions` stay, and are no longer read.
"""

from dostavka.store.schema.table import Index, Table

# Columns that tables of version 1 gain. Each may be NULL, so no row is rewritten to add it.
COLUMNS = (
    # When the producer wrote a message, if that is known. Ages and lag count from it.
    ("inbox", "written_at", "time"),
    ("receipts", "written_at", "time"),
    # When the dead-letter hooks are next due for a dead letter. See `store/announcements.py`.
    ("inbox", "announce_at", "time"),
    ("outbox", "announce_at", "time"),
)

TABLES = (
    # Which process handles the keys of each partition. `wanted_by` is a process that has asked for it.
    Table(
        "leases",
        """
        subscription name NOT NULL
        part small NOT NULL
        process name NOT NULL
        wanted_by name
        """,
        key="subscription, part",
        hot=True,
    ),
    # `horizon` is the highest message number that a process has read, and so may be running. A crash
    # of the server empties this table, which is how a process learns that its memory is out of date.
    # Where a replica gets a copy of it, a claim holds only on the `server` that took it.
    Table(
        "claims",
        """
        subscription name NOT NULL
        process name NOT NULL
        token name NOT NULL
        horizon big NOT NULL DEFAULT 0
        server big NOT NULL DEFAULT 0
        """,
        key="subscription, process",
        hot=True,
        survives_crash=False,
    ),
    # Messages whose commit did not wait for the disk. A commit that does wait moves them to `handled`.
    Table(
        "unflushed",
        """
        process name NOT NULL
        seq big NOT NULL
        subscription name NOT NULL
        written_at time NOT NULL
        """,
        key="process, seq",
        hot=True,
    ),
    # Bindings that the latest `setup` did not want. A row outlives its binding, so that an old process
    # which binds it again does not make it a wanted one.
    Table(
        "retiring",
        """
        subscription name NOT NULL
        route route NOT NULL
        handled_at time NOT NULL
        is_wanted_again small NOT NULL DEFAULT 0
        """,
        key="subscription, route",
    ),
    # Message types whose handler keeps failing. Their retries wait until a probe succeeds, or `ends_at`.
    Table(
        "slowdowns",
        """
        subscription name NOT NULL
        type name NOT NULL
        began_at time NOT NULL
        ends_at time NOT NULL
        """,
        key="subscription, type",
    ),
    # Receipts that the database was found to have forgotten, so that each loss is reported only once.
    Table(
        "rewinds",
        """
        subscription name NOT NULL
        at time NOT NULL
        seq big NOT NULL
        found_at time NOT NULL
        """,
        key="subscription, at, seq",
    ),
    # How far each schedule has got. `store/schedules.py` explains the columns.
    Table(
        "schedules",
        """
        service name NOT NULL
        name name NOT NULL
        timing text NOT NULL
        done_until time NOT NULL
        next_at time NOT NULL
        last_at time
        failed text NOT NULL
        error text
        revision big NOT NULL
        """,
        key="service, name",
        hot=True,
    ),
    # What the outside calls of `ctx.step` have returned. `received_at` and `seq` are the message's.
    Table(
        "steps",
        """
        subscription name NOT NULL
        received_at time NOT NULL
        seq big NOT NULL
        name name NOT NULL
        at time NOT NULL
        attempt int NOT NULL
        ordinal int NOT NULL
        result text NOT NULL
        """,
        key="subscription, received_at, seq, name",
        indexes=(Index("by_message", "seq, name", unique=True),),
    ),
    # The replies and refusals that a service's commands have had, for callers that wait for them.
    Table(
        "answers",
        """
        seq identity
        service name NOT NULL
        at time NOT NULL
        command_id name NOT NULL
        type name NOT NULL
        message_key name
        body bytes NOT NULL
        properties bytes NOT NULL
        """,
        key="service, at, seq",
        indexes=(Index("by_command", "command_id"),),
    ),
    # The services that have a queue for answers at the broker, which their relays must go on reading.
    Table("answer_queues", "service name NOT NULL", key="service"),
    # A bucket is a limit's name and a digest of its tenant. This is its last reserved start, and its pause.
    Table(
        "limits",
        """
        service name NOT NULL
        bucket name NOT NULL
        last_start time NOT NULL
        paused_until time NOT NULL
        expires_at time NOT NULL
        """,
        key="service, bucket",
        hot=True,
    ),
    # How many of a bucket's running places each process has, how many it wants, and since when.
    Table(
        "places",
        """
        service name NOT NULL
        bucket name NOT NULL
        process name NOT NULL
        held int NOT NULL
        wanted int NOT NULL
        since time NOT NULL
        """,
        key="service, bucket, process",
        hot=True,
    ),
    # The inbox's throttled messages, by bucket. `part` is the message's partition.
    Table(
        "throttled",
        """
        subscription name NOT NULL
        bucket name NOT NULL
        seq big NOT NULL
        part small NOT NULL
        """,
        key="subscription, bucket, seq",
        hot=True,
    ),
    # How many deliveries a subscription has dropped on purpose: other types, heartbeats and the like.
    Table("dropped", "subscription name NOT NULL\nmessages big NOT NULL", key="subscription", hot=True),
    # Subscriptions that handle nothing until they have their history, or the rows of their former name.
    # `runner` is the command that is bringing those, and `progress` says as JSON how far it has got.
    Table(
        "fills",
        """
        subscription name NOT NULL
        purpose name NOT NULL
        began_at time NOT NULL
        live_since time NOT NULL
        origin name
        runner name
        progress text NOT NULL
        """,
        key="subscription",
    ),
    # A fill or a rename deletes receipts on purpose. One from before `until_at` that is missing shows no rewind.
    Table("rearranged", "subscription name NOT NULL\nuntil_at time NOT NULL", key="subscription"),
    # Each name that a renamed service or subscription has had, and the name under which its rows are now.
    Table(
        "names",
        """
        kind name NOT NULL
        name name NOT NULL
        stored_as name NOT NULL
        first_name name NOT NULL
        """,
        key="kind, name",
    ),
)

WITH_BODIES = ("outbox", "scheduled", "sent", "inbox")
