"""Processors turn a stream of events into the result that one reader needs.

A processor is a chain that begins with `source` and ends with `Stream.to`. Attached to a service it is a
subscription, and its state, timers and table rows commit with the receipts of the messages that it read.

Example:
    ```python
    per_hour = source("per_hour", OrderPacked).window(Tumbling(3600)).count().to(Append(counts))
    per_hour.attach(service)
    ```
"""

from dostavka.processors.codec import StateError
from dostavka.processors.files import Output, Pipe
from dostavka.processors.processor import Processor
from dostavka.processors.sinks import Call, JsonLines, Publish, Sink
from dostavka.processors.state import Keyed
from dostavka.processors.stream import Stream, Windows, source
from dostavka.processors.tables import Append, Upsert
from dostavka.processors.windows import Hopping, Late, Sessions, Tumbling, Window

__all__ = [
    "Append",
    "Call",
    "Hopping",
    "JsonLines",
    "Keyed",
    "Late",
    "Output",
    "Pipe",
    "Processor",
    "Publish",
    "Sessions",
    "Sink",
    "StateError",
    "Stream",
    "Tumbling",
    "Upsert",
    "Window",
    "Windows",
    "source",
]
