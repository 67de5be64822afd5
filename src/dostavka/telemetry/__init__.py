"""Metrics, traces, health endpoints and JSON logs. Only `instrument` needs the `telemetry` extra."""

from dostavka.telemetry.endpoints import Endpoints
from dostavka.telemetry.logs import JsonFormatter
from dostavka.telemetry.observing import instrument

__all__ = ["Endpoints", "JsonFormatter", "instrument"]
