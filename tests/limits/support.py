"""A message with a tenant, and measures of when handlers ran."""

from bisect import bisect_left
from itertools import accumulate

from dostavka import Event
from dostavka.store import inbox
from dostavka.store.records import Arrival


class Call(Event, type="test.call", key="key"):
    key: str
    n: int = 0
    tenant: str = "acme"


def calls(keys, each=1, tenant="acme"):
    return [Call(key=f"{tenant}{key}", n=n, tenant=tenant) for n in range(each) for key in range(keys)]


def in_order(keys, each=1, tenant="acme"):
    """The effects of those calls."""
    return {f"{tenant}{key}": list(range(each)) for key in range(keys)}


def most_within(seconds, times):
    """The most of these times that lie in any one window of that length."""
    times = sorted(times)
    return max(bisect_left(times, time + seconds) - index for index, time in enumerate(times))


def most_at_once(spans):
    changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    return max(accumulate(change for _, change in changes))


def store_calls(service, keys, tenant="acme"):
    """Put one call for each of these keys straight in the inbox, which is far quicker than publishing them."""
    body = (
        '{{"specversion":"1.0","id":"{id}","source":"test","type":"test.call","partitionkey":"{key}",'
        '"data":{{"key":"{key}","n":{n},"tenant":"{tenant}"}}}}'
    )
    properties = b'{"content_type":"application/cloudevents+json"}'
    arrivals = []
    for n, key in enumerate(keys):
        text = body.format(id=f"{tenant}-{key}-{n}", key=key, n=n, tenant=tenant)
        arrivals.append(
            Arrival(f"{tenant}-{key}-{n}", "test", "test.call", key, None, text.encode(), properties)
        )
    connection = service.database.connection()
    for start in range(0, len(arrivals), 2000):
        connection.run(inbox.receive, service.full_name, arrivals[start : start + 2000])
