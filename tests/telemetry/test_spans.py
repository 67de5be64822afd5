import json

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.trace import SpanKind, StatusCode

from dostavka import Command, Envelope, Event, Refusal, Retry
from dostavka.contracts import encode
from dostavka.processors import Publish, source
from dostavka.telemetry import instrument
from dostavka.telemetry.metrics import Metrics
from dostavka.testing import Harness
from tests.interop.peer import Peer
from tests.stacks import ASYNC, STACKS
from tests.waiting import until
from tests.with_django.stack import DJANGO
from tests.world import QUICKLY, Other, Step, record, steps

TRACE, SPAN = 0x0AF7651916CD43DD8448EB211C80319C, 0xB7AD6B7169203331
PARENT = f"00-{TRACE:032x}-{SPAN:016x}-01"


class Legacy(Event, type="legacy", key="key", envelope=Envelope(source="erp", id=Envelope.MESSAGE_ID)):
    key: str
    n: int


class Charge(Command, type="test.charge", owner="catalog"):
    pass


def within(probe, work, **entries):
    """Do some work in a new trace with this baggage, and return the trace's id."""
    surroundings = context.Context()
    for name, value in entries.items():
        surroundings = baggage.set_baggage(name, value, surroundings)
    token = context.attach(surroundings)
    try:
        with probe.tracer.start_as_current_span("request") as span:
            work()
    finally:
        context.detach(token)
    return span.get_span_context().trace_id


def here():
    return trace.get_current_span().get_span_context().trace_id, baggage.get_baggage("tenant")


@pytest.mark.parametrize("world", [STACKS[0], ASYNC[0]], indirect=True, ids=lambda stack: stack.name)
def test_trace_and_baggage_cross_outbox_broker_retry_and_a_foreign_format(world, probe):
    shop, catalog, seen = world.service("shop"), world.service("catalog"), []

    @world.on(catalog, Step, retry=QUICKLY)
    def forward(event, ctx, work):
        seen.append(here())
        if ctx.attempt == 1:
            raise KeyError
        ctx.publish(Legacy(key=event.key, n=event.n))

    world.on(shop, Legacy)(lambda *arguments: seen.append(here()))
    probe.instrument(shop, catalog)
    world.start(shop, catalog)
    trace_id = within(probe, lambda: world.publish(shop, Step(key="a", n=1)), tenant="Łódź, north")
    until(lambda: len(probe.spans("process")) == 3 and len(probe.spans("send")) == 2)

    assert seen == 3 * [(trace_id, "Łódź, north")]
    assert {span.context.trace_id for span in probe.spans()} == {trace_id}
    place, queue = f"{world.namespace}:test.step", f"{world.namespace}.catalog"
    (create,), (send,) = probe.spans(f"create {place}"), probe.spans(f"send {place}")
    failed, handled = probe.spans(f"process {place}:{queue}")
    assert [span.kind for span in (create, send, handled)] == [
        SpanKind.PRODUCER,
        SpanKind.CLIENT,
        SpanKind.CONSUMER,
    ]
    for span in (send, failed, handled):
        assert span.parent.span_id == span.links[0].context.span_id == create.context.span_id
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "KeyError")
    message_id = create.attributes["messaging.message.id"]
    assert dict(handled.attributes) == {
        "messaging.system": "rabbitmq",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": f"{place}:{queue}",
        "messaging.rabbitmq.destination.routing_key": "test.step",
        "messaging.message.id": message_id,
        "messaging.message.conversation_id": message_id,
        "dostavka.service": "catalog",
        "dostavka.attempt": 2,
    }
    until(lambda: probe.scrape().get(("received_messages_total", "catalog", "catalog")) == 1)


def test_a_batch_links_its_messages_and_each_one_continues_its_own_trace(world, probe):
    service, seen = world.service("catalog"), []
    world.on(service, Step, batch=True)(
        lambda events, ctx, work: [one.publish(Other(key=one.key, n=0)) for one in ctx.each]
    )
    world.on(service, Other, subscription="next")(lambda *arguments: seen.append(here()))
    probe.instrument(service)
    with Harness(service) as harness:
        traces = [
            within(probe, lambda event=event: world.publish(service, event), tenant=event.key)
            for event in steps(2, 1)[0]
        ]
        harness.drain()
    batch = probe.spans("process")[0]
    assert (batch.parent, batch.attributes["messaging.batch.message_count"]) == (None, 2)
    assert [link.context.trace_id for link in batch.links] == traces
    assert [link.context.trace_id for link in probe.spans("send")[0].links] == traces
    assert seen == list(zip(traces, ["k0", "k1"], strict=True))


def test_a_processor_continues_each_trace_and_may_be_instrumented_within_a_harness(world, probe):
    service, seen = world.service("catalog"), []
    source("copy", Step).map(lambda event: Other(key=event.key, n=0)).to(Publish()).attach(service)
    service.on(Other)(lambda *arguments: seen.append(here()[0]))
    with Harness(service) as harness:
        probe.instrument(service)
        traces = [within(probe, lambda one=one: world.publish(service, one)) for one in steps(2, 1)[0]]
        harness.drain()
        assert len(harness.published(Other)) == 2
    assert seen == traces


def test_a_refusal_stays_in_its_trace_and_is_no_error(world, probe):
    service, seen = world.service("catalog"), []
    service.on(Charge)(lambda command, ctx: ctx.refuse("no"))
    service.on(Refusal)(lambda *arguments: seen.append(here()))
    probe.instrument(service)

    def send():
        with world.transaction(service) as work:
            work.call("send", Charge(), delay=60)

    with Harness(service) as harness:
        trace_id = within(probe, send, tenant="t")
        harness.advance(60)
    assert seen == [(trace_id, "t")]
    assert all(span.status.is_ok for span in probe.spans())


DATA = {"key": "a", "n": 1}
EVENT = {"specversion": "1.0", "id": "1", "source": "go", "type": "test.step"}
CARRIER = {"traceparent": PARENT, "baggage": "tenant=t"}
FOREIGN = {
    "structured": (EVENT | CARRIER | {"data": DATA}, {}),
    "structured, by an instrumented client": (EVENT | {"data": DATA}, CARRIER),
    "both": (
        EVENT | {"traceparent": PARENT, "data": DATA},
        CARRIER | {"traceparent": PARENT.replace("a", "b")},
    ),
    "binary": (DATA, {f"cloudEvents_{name}": value for name, value in (EVENT | CARRIER).items()}),
    "envelope": (DATA, {name.title(): value for name, value in CARRIER.items()}),
}


@pytest.mark.parametrize("sdk", [True, False])
def test_other_producers_contexts_are_continued_even_without_an_sdk(world, probe, sdk):
    service, seen = world.service("catalog"), []
    service.on(Step, Legacy)(lambda event, ctx: ctx.publish(Other(key="a", n=1)))
    service.on(Other)(lambda *arguments: seen.append(here()))
    instrument(service, metrics=False, tracer_provider=probe.provider if sdk else trace.NoOpTracerProvider())
    for name, (body, headers) in FOREIGN.items():
        with Harness(service) as harness:
            harness.deliver(json.dumps(body).encode(), id="1", properties={"headers": headers})
            harness.drain()
        assert seen.pop() == (TRACE, "t"), name


@pytest.mark.parametrize("value", ["", "00-zz", 7, {"base64": "/w=="}, "x" * 100_000])
def test_a_malformed_context_starts_a_new_trace(world, probe, value):
    service = world.subscriber()
    probe.instrument(service)
    with Harness(service) as harness:
        harness.deliver(Step(**DATA), properties={"headers": dict.fromkeys([*CARRIER, "tracestate"], value)})
        harness.drain()
    assert (world.effects(service), probe.spans("process")[0].parent) == ({"a": [1]}, None)


def test_trace_context_never_makes_a_message_too_large(world, probe):
    event = Step(**DATA)
    tight = world.subscriber(max_size=len(encode(event, source="catalog").body) + 7)
    roomy = world.subscriber("roomy")
    probe.instrument(tight, roomy)
    for service in (tight, roomy):
        with Harness(service) as harness:
            entries = {f"name{n}": "v" * 3000 for n in range(10)}
            trace_id = within(probe, lambda: world.publish(service, event), **entries)  # noqa: B023
            harness.drain()
        assert world.effects(service) == {"a": [1]}
    assert probe.spans("process")[-1].context.trace_id == trace_id


@pytest.mark.parametrize("moment", ["on_start", "on_end"])
def test_failing_telemetry_fails_no_publish_and_no_handler(world, probe, monkeypatch, caplog, moment):
    def broken(*arguments, **options):
        raise RuntimeError("the exporter is broken")

    service = world.service("catalog")

    @world.on(service, Step, retry=Retry(1))
    def handle(event, ctx, work):
        record(event, ctx, work)
        assert event.key == "k0"

    probe.provider.add_span_processor(type("Broken", (SpanProcessor,), {moment: broken})())
    for name in ("sent", "received", "ran", "finished"):
        monkeypatch.setattr(Metrics, name, broken)
    probe.instrument(service)
    with Harness(service) as harness:
        world.publish(service, *steps(2, 1)[0])
        harness.drain(raising=False)
    assert world.effects(service) == {"k0": [0]}
    assert [type(one.error) for one in harness.failures] == [AssertionError]
    assert caplog.text.count("telemetry raised RuntimeError") == 1
    assert not trace.get_current_span().get_span_context().is_valid


@pytest.mark.parametrize("world", STACKS[:1], indirect=True)
def test_a_queue_that_is_also_the_routing_key_is_named_once(world, probe):
    catalog = world.subscriber()
    catalog.setup()
    probe.instrument(catalog)
    body = encode(Step(key="a", n=0), source="stranger").body
    with Peer(world.broker, world.namespace) as peer:
        peer.send("", catalog.full_name, body)
    world.start(catalog)

    [span] = until(lambda: probe.spans("process"))

    assert span.attributes["messaging.destination.name"] == catalog.full_name


@pytest.mark.parametrize("world", [STACKS[0], DJANGO[0]], indirect=True, ids=lambda stack: stack.name)
def test_a_span_has_the_error_of_a_commit_that_its_thread_did_not_wait_for(world, probe):
    service = world.service("catalog")
    world.query(service, "CREATE TABLE once (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    keys = {}

    @world.on(service, Step, retry=Retry(attempts=1))
    def handle(step, ctx, work):
        keys[ctx.id] = step.key
        if step.key.endswith("5"):
            work.execute("INSERT INTO once VALUES (1), (1)")
        record(step, ctx, work)

    probe.instrument(service)
    events, expected = steps(keys=60, each=1)
    service.setup()
    world.publish(service, *events)
    world.start(service)

    until(lambda: len(probe.spans("process")) == len(events))
    failed = {
        keys[span.attributes["messaging.message.id"]]
        for span in probe.spans("process")
        if span.status.status_code is StatusCode.ERROR
    }
    assert failed == {f"k{n}" for n in range(5, 60, 10)}
    assert world.effects(service) == {key: [0] for key in expected.keys() - failed}


def test_a_refused_commands_span_ends_with_no_error(world, probe):
    service = world.service("catalog")
    service.on(Charge)(lambda command, ctx: ctx.refuse("no funds"))
    probe.instrument(service)
    world.start(service)
    with world.transaction(service) as work:
        work.call("send", Charge())

    [span] = until(lambda: probe.spans("process"), 10)
    assert span.status.status_code is StatusCode.UNSET
