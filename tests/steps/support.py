from tests.stacks import AsyncWork


def step(work, ctx, name, function, **options):
    """`ctx.step`, awaited if the handler is async."""
    result = ctx.step(name, function, **options)
    return work.run(result) if isinstance(work, AsyncWork) else result


class Providers:
    """Stands for outside services, and notes each call's name and key."""

    def __init__(self):
        self.calls = []

    def __call__(self, name):
        def call(key):
            self.calls.append((name, key))
            return {"call": len(self.calls)}

        return call

    @property
    def names(self):
        return [name for name, _ in self.calls]
