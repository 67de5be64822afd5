"""The library's stack with metrics on and every span recorded. The exporter drops them, so its cost is left out."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks.stacks import common, library
from dostavka.telemetry import instrument


class Dropping(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(Dropping()))
instrument(common.sender, library.receiver, tracer_provider=provider)


def __getattr__(name):
    return getattr(library, name)
