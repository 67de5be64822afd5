"""What an operator is told about a gap."""

from datetime import UTC, datetime

from dostavka.store.gaps import Cause


def explanation(subscription: str, cause: Cause) -> str:
    if cause is Cause.REWOUND:
        return f"the database of {subscription} has gone back in time, as after a failover or a restore"
    return f"the queue of {subscription}, its bindings or an exchange had been deleted"


def gap_advice(subscription: str, since: float, cause: Cause) -> str:
    """`since` is when the subscription began. A lost message may have waited in a queue for any time."""
    start = datetime.fromtimestamp(int(since), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return (
        f"{explanation(subscription, cause)}, so it may have missed messages;"
        f" fill the gap in order with `dostavka fill APP {subscription} --from PRODUCER_APP`, or without access to"
        f" both databases with `dostavka resend PRODUCER_APP --to {subscription} --since {start}` at each producer"
    )
