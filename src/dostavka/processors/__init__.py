"""Processors: source, filter, transform, state, windows, sink. Each is a subscription of a service."""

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
