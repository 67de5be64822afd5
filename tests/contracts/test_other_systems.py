"""Other systems' formats, with no server."""

import base64
import dataclasses
import gzip
import io
import json
import tracemalloc
import zlib
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from kombu.utils import json as kombu_json
from pydantic import AwareDatetime

from dostavka import Command, Envelope, Event, Raw, envelopes
from dostavka.contracts import Reader, encode
from dostavka.contracts.asyncapi import asyncapi
from dostavka.contracts.catalog import Catalog
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge, UnknownContract
from dostavka.processors import JsonLines, Pipe, source
from tests.contracts.samples import Paid, cloudevent, dump

NINE = datetime(2026, 11, 2, 9, tzinfo=UTC)
PLAIN = Envelope(source="erp", id=Envelope.MESSAGE_ID)
ANY = Reader([Raw.matching("#")])


def contract(type, envelope=PLAIN, base=Event, **keywords):
    class Counted(base, type=type, key="n", envelope=envelope, **keywords):
        n: int

    return Counted


def type_read(reader, **properties):
    return reader.decode(b'{"n": 1}', {"message_id": "m", **properties}).type


@pytest.mark.parametrize("second", [PLAIN, dataclasses.replace(PLAIN, source="crm")], ids=["one", "two"])
@pytest.mark.parametrize("key", ["", "opened", "closed"])
def test_lookalike_contracts_are_told_apart_by_their_fanout_exchanges(second, key):
    reader = Reader([contract("opened", exchange="opens"), contract("closed", second, exchange="closes")])
    assert type_read(reader, exchange="opens", routing_key=key) == "opened"
    assert type_read(reader, exchange="closes", routing_key=key) == "closed"
    with pytest.raises(ContractError, match="no type"):
        type_read(reader, exchange="leads-to-both", routing_key="")


@pytest.mark.parametrize("second", [PLAIN, dataclasses.replace(PLAIN, source="crm")], ids=["one", "two"])
def test_a_command_sent_by_its_bare_type_is_not_taken_for_an_event(second):
    reader = Reader([contract("opened", exchange="opens"), contract("close", second, Command, owner="desk")])
    assert type_read(reader, exchange="dostavka", routing_key="close") == "close"
    assert type_read(reader, exchange="opens", routing_key="close") == "opened"


def test_the_only_untyped_contract_does_not_take_what_was_routed_to_another():
    with pytest.raises(UnknownContract, match=r"order\.paid"):
        type_read(
            Reader([contract("opened", exchange="opens"), Paid]),
            exchange="dostavka",
            routing_key="order.paid",
        )


def test_contracts_that_cannot_be_told_apart_are_refused():
    route = {"exchange": "all", "routing_key": "#"}
    with pytest.raises(ConfigurationError, match="cannot be told apart"):
        Reader([contract("a", **route), contract("b", dataclasses.replace(PLAIN, source="crm"), **route)])
    one_system = Reader([contract("a", **route), contract("b", **route)])
    assert type_read(one_system, exchange="all", routing_key="x", type="b") == "b"
    with pytest.raises(ContractError, match="fits a and b alike"):
        type_read(one_system, exchange="all", routing_key="x")


@pytest.mark.parametrize("character", ["\0", "\n", "\x1f", "\x7f", "\x9b", "\ufffe"])
def test_no_attribute_is_written_with_a_character_that_cloudevents_forbids(character):
    class Keyed(Event, type="keyed", key="key"):
        key: str

    with pytest.raises(ContractError, match="its key, key, holds a control character"):
        encode(Keyed(key=f"a{character}"), source="s")
    inherited = dict.fromkeys(("correlation_id", "causation_id", "reply_to"), f"a{character}")
    event = json.loads(encode(Keyed(key="no\u00a0break"), source="s", **inherited).body)
    assert event["partitionkey"] == "no\u00a0break"
    assert all(event[name].isprintable() for name in ("correlationid", "causationid", "replyto"))


@pytest.mark.parametrize(("unit", "number"), [("s", 1793610000), ("ms", 1793610000000)])
def test_a_numeric_time_is_read_and_written_in_its_unit(unit, number):
    envelope = Envelope(source="erp", id="id", time="at", time_unit=unit)

    class Timed(Event, type="timed", envelope=envelope):
        at: AwareDatetime | None = None

    got = Reader([Timed]).decode(dump({"id": "1", "at": number}), {})
    assert got.time == got.message.at == NINE
    assert json.loads(encode(got.message, source="s").body)["at"] == number
    assert type(json.loads(encode(Timed(), source="s").body)["at"]) is int
    with pytest.raises(ContractError, match="time_unit"):
        Reader([Timed]).decode(dump({"id": "1", "at": 10**18}), {})


def test_an_envelope_sets_the_content_type_and_headers():
    envelope = dataclasses.replace(PLAIN, content_type="application/vnd.erp+json", headers={"tenant": "eu"})
    written = encode(contract("a", envelope)(n=1), source="s")
    assert (written.content_type, written.headers["tenant"]) == ("application/vnd.erp+json", "eu")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"headers": {"CC": "x"}}, "reserved"),
        ({"headers": {"n": 1}}, "must be text"),
        ({"time_unit": "us", "time": "at"}, '"s" or "ms"'),
        ({"time_unit": "s"}, "needs time="),
        ({"content_type": ""}, "media type"),
        ({"body": dict}, "needs a data= function"),
        ({"data": max, "fields": {"a": "b"}}, "leave fields= out"),
        ({"type": 3}, "not a place"),
    ],
)
def test_a_wrong_envelope_option_names_its_fix(options, says):
    with pytest.raises(ContractError, match=says):
        dataclasses.replace(PLAIN, **options)


WRITABLE = [
    envelopes.celery(),
    envelopes.masstransit("mt"),
    envelopes.nservicebus("nsb"),
    envelopes.spring("spring"),
    envelopes.stripe(),
    envelopes.github(),
    envelopes.standard_webhooks("standard"),
]


def test_one_reader_tells_all_the_ready_made_envelopes_apart_without_our_own_headers():
    contracts = [contract(f"{envelope.source}.counted", envelope) for envelope in WRITABLE]
    reader = Reader([*contracts, contract("t.created", envelopes.debezium("db")), Paid])
    for each in contracts:
        written = encode(each(n=7), source="s")
        theirs = {name: value for name, value in written.headers.items() if "dostavka" not in name}
        properties = {"message_id": written.id, "headers": theirs}
        assert reader.split(written.body, properties) is None
        got = reader.decode(written.body, properties)
        assert (got.message, got.id, got.source, got.key) == (each(n=7), written.id, written.source, "7")
    described = asyncapi(Catalog("s", "n", tuple(contracts)))["components"]["messages"]
    assert described["mt.counted.v1"]["contentType"] == "application/vnd.masstransit+json"


class Task(Command, type="task", owner="o", envelope=envelopes.celery()):
    n: int
    values: tuple[datetime, date, time, Decimal, UUID, bytes, bytes] | None = None


def read_task(args, kwargs, workflow=None, **headers):
    body = kombu_json.dumps([args, kwargs, workflow]).encode()
    return Reader([Task]).decode(body, {"headers": {"id": "1", "task": "task", **headers}}).message


def test_celerys_own_serializer_and_ours_agree_on_rich_values():
    values = (NINE, NINE.date(), time(9), Decimal("1.10"), UUID(int=5), b"text", b"\xfb\xff")
    assert read_task([1, values], {}) == Task(n=1, values=values)
    written = encode(Task(n=1, values=values), source="s")
    assert kombu_json.loads(written.body)[1] == {"n": 1, "values": list(values)}


@pytest.mark.parametrize(
    ("task", "headers", "says"),
    [
        (([1, None, 3], {}), {}, "unknown field 'argument 3'"),
        (([1], {"n": 2}), {}, "both by position and by name"),
        (([1], {}, {"chain": [{"task": "next"}]}), {}, "sent with chain"),
        (([1], {}), {"eta": (datetime.now(UTC) + timedelta(days=1)).isoformat()}, "eta has not come"),
        (([1], {}), {"expires": "2020-01-01T00:00:00+00:00"}, "expired"),
    ],
)
def test_a_task_that_would_run_otherwise_than_celery_runs_it_is_refused(task, headers, says):
    with pytest.raises(ContractError, match=says):
        read_task(*task, **headers)


def test_a_debezium_change_has_one_id_however_often_it_is_sent():
    envelope = envelopes.debezium("db")
    reader = Reader([contract("orders.created", envelope), contract("public.orders.updated", envelope)])

    def read(op="c", n=1, wrap=lambda change: change, **origin):
        origin = {"schema": "public", "table": "orders", "lsn": 9, "ts_ms": 1793610000000} | origin
        change = {"op": op, "before": None, "after": {"n": n}, "source": origin, "ts_ms": len(origin)}
        return reader.decode(dump(wrap(change)), {})

    first = read()
    assert (first.type, first.key, first.time) == ("orders.created", "1", NINE)
    assert read(version="3.1", sequence="[8,9]").id == first.id
    assert read(wrap=lambda change: {"schema": {}, "payload": change}).id == first.id
    assert len({first.id, read(lsn=10).id, read("r").id, read("r", n=2).id}) == 4
    assert (read("r").type, read("u").type) == ("orders.created", "public.orders.updated")
    for no_change in (b"", b"null", b'{"schema": null, "payload": null}', b'{"ts_ms": 1}'):
        assert reader.split(no_change, {}) == []
    assert reader.split(b"", {"headers": {"ce-specversion": "1.0"}}) is None
    with pytest.raises(ContractError, match="can only be received"):
        encode(first.message, source="s")


@pytest.mark.parametrize(
    ("properties", "compress"),
    [
        ({"content_encoding": "gzip"}, gzip.compress),
        ({"content_encoding": "gzip, UTF-8"}, gzip.compress),
        ({"content_encoding": "deflate"}, zlib.compress),
        ({"headers": {"compression": "application/x-gzip"}}, zlib.compress),
    ],
)
def test_a_compressed_body_is_read_within_the_limit(properties, compress):
    reader = Reader([Paid], max_size=100_000)
    assert reader.identify(compress(cloudevent()), properties).key == "42"
    assert reader.decode(compress(cloudevent()), properties).message == Paid(order_id=42, amount=5)
    with pytest.raises(ContractError, match="damaged"):
        reader.decode(compress(cloudevent())[:-9], properties)

    bomb = compress(bytes(20_000_000))
    tracemalloc.start()
    try:
        for read in (reader.identify, reader.decode):
            with pytest.raises(MessageTooLarge, match="decompresses to more than the limit of 100000"):
                read(bomb, properties)
        assert reader.split(bomb, properties) is None
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


DATA = [
    ("application/json", b'{"a": 1}', {"a": 1}),
    ("application/json", b"[1, 2]", [1, 2]),
    ("text/json", b"0", 0),
    ("application/ld+json", b'"text"', "text"),
    ("application/json", b"false", False),
    ("text/plain", b"21.5", "21.5"),
    ("text/plain; charset=ISO-8859-1", b"\xe9", "é"),
    ("application/xml", b"<a/>", "<a/>"),
    ("image/png", b"\x89PNG", b"\x89PNG"),
    (None, b"\xff", b"\xff"),
    (None, b"", None),
]


@pytest.mark.parametrize(("content_type", "raw", "data"), DATA)
def test_data_of_every_kind_reaches_a_pattern_in_every_mode(content_type, raw, data):
    attributes = {"specversion": "1.0", "id": "1", "source": "/s", "type": "Any Type"}
    headers = {f"ce-{name}": value for name, value in attributes.items()}
    event = attributes | {"datacontenttype": content_type}
    deliveries = [(raw, {"content_type": content_type, "headers": headers})]
    if raw:
        deliveries.append((dump(event | {"data_base64": base64.b64encode(raw).decode()}), {}))
    if not isinstance(data, bytes):
        deliveries.append((dump(event | {"data": data}), {}))
    for body, properties in deliveries:
        assert ANY.split(body, properties) is None
        assert ANY.identify(body, properties).id == "1"
        message = ANY.decode(body, properties).message
        assert (message.type, message.version, message.body) == ("Any Type", 1, body)
        assert (message.data, type(message.data)) == (data, type(data))


def test_a_pattern_takes_odd_but_valid_attributes():
    got = ANY.decode(cloudevent(schemaversion="2.1", time="2016-12-31t23:59:60z"), {})
    assert (got.message.version, got.time) == (None, datetime(2016, 12, 31, 23, 59, 59, tzinfo=UTC))


def test_a_pattern_takes_only_types_without_a_contract():
    orders, stripe = Raw.matching("order.*"), Raw.matching("charge.#", envelope=envelopes.stripe())
    reader = Reader([Paid, orders, stripe])
    assert type(reader.decode(cloudevent(), {}).message) is Paid
    assert type(reader.decode(cloudevent(type="order.lost"), {}).message) is orders
    for unknown in (cloudevent(schemaversion=2), cloudevent(type="user.left")):
        with pytest.raises(UnknownContract):
            reader.decode(unknown, {})
    charge = dump({"id": "e", "type": "charge.x", "created": 1, "data": {"object": {"n": 1}}})
    assert reader.decode(charge, {}).message.data == {"n": 1}
    ours = encode(contract("order.counted")(n=1), source="s")
    got = reader.decode(ours.body, {"headers": ours.headers})
    assert (type(got.message), got.message.data, got.key) == (orders, {"n": 1}, "1")


def test_pipe_reads_batches_and_data_of_every_kind(tmp_path):
    def event(id, **rest):
        return {"specversion": "1.0", "id": id, "source": "/s", "type": "t", **rest}

    lines = [
        event("1", datacontenttype="text/plain", data="21.5"),
        [event("2", data=[1]), event(None), event("1"), event("3", data_base64="/w==")],
        [],
    ]
    processor = source("p", Raw.matching("#")).map(lambda raw: repr(raw.data)).to(JsonLines(tmp_path / "out"))
    outputs = list(Pipe(processor, io.BytesIO(b"\r\n".join(map(dump, lines)))))
    assert [json.loads(one.data) for one in outputs if one.kind == "result"] == ["'21.5'", "[1]", r"b'\xff'"]
    no_id, empty = [one for one in outputs if one.kind == "error"]
    assert (no_id.line, no_id.data[:34]) == (2, "event 2: the CloudEvent has no id;")
    assert empty.line == 3  # nothing says that it is meant as a batch
