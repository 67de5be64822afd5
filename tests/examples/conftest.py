import pytest

from tests.examples.publishing import Publishing


@pytest.fixture(params=["sqlite", "servers"])
def publishing(request, tmp_path, namespace):
    """The publishing example, not yet started."""
    urls = map(request.getfixturevalue, ["postgres", "rabbitmq"] if request.param == "servers" else [])
    example = Publishing(tmp_path, namespace, *urls)
    with example.cleanup:
        yield example
