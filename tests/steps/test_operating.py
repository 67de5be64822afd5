"""Steps in `trace`, the console, replays, trimming and `forget`."""

from dostavka import Retention, Retry, operations
from dostavka.runtime.retention import Cleaner
from tests.console.support import Page, client_of
from tests.isolation.support import ONCE, dead, expect, named, on_stacks, start_with
from tests.steps.support import Providers
from tests.waiting import until
from tests.world import Step, record

on_stores = on_stacks(named("postgresql", "mysql", "sqlite"), always=("postgresql", "mysql", "sqlite"))
ANN = "ann@example.com"


@on_stores
def test_a_replay_keeps_the_results_unless_it_is_told_not_to(world, cli):
    catalog, providers = world.service("catalog"), Providers()

    @catalog.on(Step, retry=ONCE)
    def handle(event, ctx):
        raise KeyError([ctx.step(name, providers(name))["call"] for name in ("charge", "label")])

    def replay(*options):
        cli("dead", "replay", catalog, "--all", *options)
        return until(lambda: dead(catalog))["a"]

    start_with(world, catalog, [Step(key="a", n=1)])
    until(lambda: dead(catalog))
    assert replay() == "KeyError: [1, 2]"
    error = cli.error("dead", "replay", catalog, "--all", "--fresh-step", "lable")
    assert "none of these dead letters has a stored step 'lable'" in error
    assert "'charge', 'label'" in error
    assert replay("--fresh-step", "label") == "KeyError: [1, 3]"
    assert replay("--fresh-steps") == "KeyError: [4, 5]"
    assert len(set(providers.calls)) == 2


@on_stacks(named("postgresql"))
def test_trace_and_the_console_show_steps_among_the_attempts(world, cli):
    catalog = world.service("catalog")

    @world.on(catalog, Step, retry=Retry(delay=0.01))
    def handle(event, ctx, work):
        ctx.step("<b>charge", lambda key: "<script> https://me:never-print@example.com")
        ctx.step("label", lambda key: 1 / (ctx.attempt - 1))
        record(event, ctx, work)

    start_with(world, catalog, [Step(key="a", n=1)])
    expect(world, catalog, {"a": [1]})
    [journey] = operations.trace("a", catalog).messages
    assert [one.event for one in journey.timeline][-5:] == ["received", "step", "attempt", "step", "handled"]
    assert 'step "label" done in attempt 2' in cli("trace", "a", catalog).output
    [reception] = cli.json("trace", "a", catalog)["messages"][0]["receptions"]
    assert reception["steps"][1]["result"] == "1.0"

    page = Page(client_of(catalog).get("/message", params={"id": journey.id}))
    assert 'step "<b>charge" done in attempt 1' in page.text
    assert '"<script> https://me:***@example.com"' in page.text


def run_with_one_dead(world, events, **options):
    """Each message stores its note in a step. The one with n=0 then dies."""
    catalog = world.service("catalog", **options)

    @world.on(catalog, Step, retry=ONCE)
    def handle(event, ctx, work):
        ctx.step("look up", lambda key: ANN if event.note == "finds her" else event.key)
        assert event.n
        record(event, ctx, work)

    with start_with(world, catalog, events):
        effects = {one.key: [one.n] for one in events if one.n}
        expect(world, catalog, effects, [one.key for one in events if not one.n])
    return catalog


def results(world, service):
    return sorted(text.strip('"') for (text,) in world.query(service, "SELECT result FROM dostavka_steps"))


@on_stores
def test_results_are_trimmed_with_their_message_and_never_before(world):
    events = [Step(key="done", n=1), Step(key="dead", n=0)]
    catalog = run_with_one_dead(world, events, retention=Retention(receipts=1000))
    cleaner = Cleaner(catalog, catalog.database.connection())
    cleaner.trim()
    assert results(world, catalog) == ["dead", "done"]
    catalog.database.dialect.advance(1001)
    cleaner.trim()
    assert results(world, catalog) == ["dead"]
    operations.discard(catalog, operations.ALL)
    cleaner.trim()
    assert results(world, catalog) == []


@on_stores
def test_forget_erases_results_except_those_that_an_unhandled_message_needs(world):
    events = [
        Step(key=ANN, n=1),
        Step(key="bob", n=1),
        Step(key="mentions", n=1, note="finds her"),
        Step(key="waits", n=0, note="finds her"),
    ]
    catalog = run_with_one_dead(world, events)
    done = operations.forget(ANN, catalog)
    assert ("results of steps", 2) in [(one.what, one.count) for one in done.erased]
    assert [(one.what, one.count) for one in done.kept] == [
        ("results of steps that unhandled messages need", 1)
    ]
    assert results(world, catalog) == [ANN, "bob"]

    operations.discard(catalog, operations.ALL)
    assert not operations.forget(ANN, catalog).kept
    assert results(world, catalog) == ["bob"]


@on_stacks(named("postgresql", "mysql", "sqlite"), always=("sqlite",))
def test_results_and_keys_follow_their_message_through_a_rename(world):
    providers = Providers()

    def version(subscription):
        catalog = world.service("catalog")

        @world.on(catalog, Step, subscription=subscription, retry=ONCE)
        def handle(event, ctx, work):
            ctx.step("charge", providers("charge"))
            ctx.step("label", lambda key: providers("label")(key) and 1 / (subscription == "new"))
            record(event, ctx, work)

        return catalog

    old, new = version("old"), version("new")
    with start_with(world, old, [Step(key="a", n=1)]):
        until(lambda: dead(old))
    new.setup()
    operations.rename(new, "old", "new")
    world.start(new)
    operations.replay(new, operations.ALL)
    world.expect(new, {"a": [1]}, "new")
    assert providers.names == ["charge", "label", "label"]
    assert len(set(providers.calls)) == 2
