"""Headers and the publish hook, beyond what the conformance suite shows on every stack."""

import contextlib

import pytest
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dostavka import Envelope, Event, RecordsEvents, Service
from dostavka.errors import ConfigurationError, ContractError, MessageTooLarge
from dostavka.processors import Publish, source
from dostavka.testing import Harness
from tests.world import Other, Step

SECRET = "s3cret-word"


class Base(DeclarativeBase):
    pass


class Order(RecordsEvents, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class Legacy(
    Event, type="test.legacy", envelope=Envelope(source="old", id=Envelope.MESSAGE_ID, headers={"kind": "x"})
):
    n: int


@pytest.fixture
def shop():
    return Service("shop", database="sqlite://", propagate_headers=["tenant"])


def hearing(service, contract):
    """The headers of each such message that the service will handle."""
    heard = []
    service.on(contract, subscription="hearing")(lambda message, ctx: heard.append(dict(ctx.headers)))
    return heard


def publish(service, event, **options):
    with service.database.engine.begin() as connection:
        return service.publish(connection, event, **options)


@pytest.mark.parametrize(
    ("headers", "kind", "names"),
    [
        *[({name: SECRET}, ContractError, "RabbitMQ") for name in ("CC", "BCC", "x-death", "X-Delay")],
        ({"x-dostavka-id": SECRET}, ContractError, "another name"),
        ({"ce-specversion": SECRET}, ContractError, "CloudEvents"),
        ({"compression": SECRET}, ContractError, "compression"),
        *[({name: SECRET}, ContractError, "128 letters") for name in ("", "a b", "a\n", "a" * 129, 5)],
        ({"tenant": 5}, ContractError, "must be text"),
        ({"tenant": SECRET + "\ud800"}, ContractError, "surrogate"),
        ([("tenant", SECRET)], ContractError, "mapping"),
        ({"a": SECRET + "é" * 4096}, MessageTooLarge, "limit is 8192"),
        ({f"h{n}": "" for n in range(65)}, MessageTooLarge, "limit is 64"),
    ],
)
def test_bad_headers_are_refused_by_name_and_nothing_is_written(shop, headers, kind, names):
    with Harness(shop) as harness:
        with pytest.raises(kind, match=names) as refusal:
            publish(shop, Step(key="a", n=0), headers=headers)
        with pytest.raises(kind, match=names):
            Order().record(Step(key="a", n=0), headers=headers)
        assert harness.published() == []
    assert SECRET not in str(refusal.value)


def test_a_reserved_name_cannot_be_propagated_or_added_by_a_hook(shop):
    with pytest.raises(ContractError, match="RabbitMQ"):
        Service("shop", database="sqlite://", propagate_headers=["CC"])
    shop.on_publish(lambda publication: publication.headers.update(BCC="elsewhere"))
    with Harness(shop), pytest.raises(ContractError, match="RabbitMQ"):
        publish(shop, Step(key="a", n=0))


def test_headers_go_beside_an_envelopes_own_and_cannot_replace_them(shop):
    heard = hearing(shop, Legacy)
    with Harness(shop) as harness:
        publish(shop, Legacy(n=1), headers={"tenant": "acme"})
        with pytest.raises(ContractError, match="writes the header kind"):
            publish(shop, Legacy(n=1), headers={"kind": "y"})
        harness.drain()
    assert heard == [{"tenant": "acme", "kind": "x"}]


def test_another_systems_headers_are_text(shop):
    heard = hearing(shop, Step)
    with Harness(shop) as harness:
        harness.deliver(
            Step(key="a", n=0), properties={"headers": {"tenant": 7, "x-list": [True], "none": None}}
        )
        harness.drain()
    assert heard == [{"tenant": "7", "x-list": "[true]"}]


def test_every_way_of_writing_in_a_handler_propagates_and_a_given_header_wins(shop, monkeypatch):
    monkeypatch.setattr(Order, "__service__", shop, raising=False)
    Base.metadata.create_all(shop.database.engine)
    heard, event = hearing(shop, Other), Other(key="a", n=0)

    @shop.on(Step)
    def handle(step, ctx):
        ctx.publish_many([event], headers={"more": "1"})
        ctx.publish(event, headers={"tenant": "globex"})
        ctx.session.add(order := Order())
        order.record(event, headers={"more": "2"})

    with Harness(shop) as harness:
        harness.deliver(Step(key="a", n=0), headers={"tenant": "acme", "user": "ada"})
        harness.drain()
        with Session(shop.database.engine) as session, session.begin():
            session.add(order := Order())
            order.record(event)
        harness.drain()
    assert heard == [
        {"tenant": "acme", "more": "1"},
        {"tenant": "globex"},
        {"tenant": "acme", "more": "2"},
        {},
    ]


def test_a_batch_holds_one_tenant_and_keeps_each_keys_order(shop):
    batches, heard = [], hearing(shop, Other)

    @shop.on_batch(Step)
    def index(steps, ctx):
        batches.append((ctx.headers.get("tenant"), [step.n for step in steps]))
        ctx.publish(Other(key="a", n=0))
        with pytest.raises(ContractError, match="no single user header"):
            ctx.headers.get("user")
        assert ctx.headers.get("absent") is None

    with Harness(shop) as harness:
        for n, (key, tenant) in enumerate(["aA", "bB", "cA", "bA", "dB", "e-"]):
            headers = {} if tenant == "-" else {"tenant": tenant}
            harness.deliver(Step(key=key, n=n), headers=headers | {"user": str(n)})
        harness.drain()

    assert batches == [("A", [0, 2]), ("B", [1, 4]), ("A", [3]), (None, [5])]
    assert heard == [{"tenant": "A"}, {"tenant": "B"}, {"tenant": "A"}, {}]


@pytest.mark.parametrize("changes_key", [False, True])
def test_a_processors_timer_fires_under_the_tenant_that_set_it(shop, changes_key):
    heard, entered = hearing(shop, Other), []
    shop.use(lambda ctx: contextlib.nullcontext(entered.append(ctx.headers["tenant"])))
    shop.on_publish(lambda publication: publication.headers["tenant"])

    def on_timer(name, ctx):
        yield Other(key=ctx.key, n=0)

    stream = source("timeouts", Step)
    stream = stream.key_by(lambda step: step.key.upper()) if changes_key else stream
    stream.stateful(int, lambda step, ctx: ctx.set_timer("late", after=60), on_timer=on_timer).to(
        Publish()
    ).attach(shop)

    with Harness(shop) as harness:
        for tenant in ("acme", "globex"):
            harness.deliver(Step(key=tenant, n=0), headers={"tenant": tenant})
        harness.drain()
        assert heard == []
        harness.advance(120)

    assert sorted(one["tenant"] for one in heard) == ["acme", "globex"]
    assert set(entered) == {"acme", "globex"}


def test_a_publish_hook_may_surround_the_encoding_and_cannot_hide_its_error():
    shop, seen = Service("shop", database="sqlite://", max_size=1000), []

    @shop.on_publish
    @contextlib.contextmanager
    def watch(publication):
        with contextlib.suppress(MessageTooLarge):
            yield
        seen.append((publication.message.n, publication.id))

    with Harness(shop):
        message_id = publish(shop, Step(key="a", n=0))
        with pytest.raises(MessageTooLarge):
            publish(shop, Step(key="a", n=1, note="x" * 1000))
    assert seen == [(0, message_id), (1, None)]


def test_an_async_publish_hook_is_refused(shop):
    async def hook(publication):
        pass

    with pytest.raises(ConfigurationError, match="plain def"):
        shop.on_publish(hook)
