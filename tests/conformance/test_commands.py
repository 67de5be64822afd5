from dostavka import Command, Refusal
from tests.world import Step, record


class Take(Command, type="test.take", owner="catalog", key="key"):
    key: str
    n: int


def test_a_command_waits_runs_once_and_is_answered_or_refused(world):
    shop, catalog = world.service("shop"), world.service("catalog")

    @world.on(catalog, Take)
    def take(command, ctx, work):
        record(command, ctx, work)
        ctx.reply(Step(key=command.key, n=command.n))
        if command.n == 1:
            ctx.refuse("sold out")

    @world.on(shop, Step, Refusal)
    def hear(answer, ctx, work):
        record(Step(key=f"{ctx.command_id}: {getattr(answer, 'reason', 'done')}", n=0), ctx, work)

    world.start(shop)
    with world.transaction(shop) as work:
        for n in (0, 0, 1, 1, 2):
            assert work.call("send", Take(key="a", n=n), id=f"c{n}") == f"c{n}"
    world.start(catalog)
    world.expect(shop, {"c0: done": [0], "c1: sold out": [0], "c2: done": [0]})
    assert world.effects(catalog) == {"a": [0, 2]}
