import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from dostavka.telemetry import instrument
from tests.stacks import STACKS
from tests.world import World


class Probe:
    """A tracer provider and a registry of one test's own."""

    def __init__(self):
        self.exporter, self.registry = InMemorySpanExporter(), CollectorRegistry()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")

    def instrument(self, *services):
        instrument(*services, registry=self.registry, tracer_provider=self.provider)

    def spans(self, prefix=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def scrape(self):
        """Each sample by its short name and its labels' values."""
        return {
            (sample.name.removeprefix("dostavka_"), *sample.labels.values()): sample.value
            for family in self.registry.collect()
            for sample in family.samples
        }


@pytest.fixture
def probe():
    return Probe()


@pytest.fixture
def world(request, namespace, new_database):
    """SQLite with no broker, unless a test asks for another stack, which then comes with RabbitMQ."""
    stack = getattr(request, "param", None)
    world = World(stack or STACKS[1], stack and request.getfixturevalue("rabbitmq"), namespace, new_database)
    with world.cleanup:
        yield world
