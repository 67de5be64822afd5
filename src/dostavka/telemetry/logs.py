"""One JSON object for each line of a log."""

import json
import logging
import math
import sys
from datetime import UTC, datetime

from dostavka.errors import clean

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_LONGEST = 32_000


class JsonFormatter(logging.Formatter):
    """Formats logs as JSON lines. A record's `extra=` values become fields, and passwords in URLs are masked."""

    def format(self, record: logging.LogRecord) -> str:
        """The record as one line of JSON, with the ids of the current trace and span if there is one."""
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "pid": record.process,
            "thread": record.threadName,
        }
        if trace := sys.modules.get("opentelemetry.trace"):  # unless it is imported, there is no span
            span = trace.get_current_span().get_span_context()
            if span.is_valid:
                fields |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        if record.exc_info and record.exc_info[1] is not None:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields.setdefault(name, value)
        return json.dumps({name: _plain(value) for name, value in fields.items()})


def _plain(value: object) -> object:
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return clean(str(value), _LONGEST)
