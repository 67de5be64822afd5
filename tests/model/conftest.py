import logging

import pytest

from tests.model.system import Site


@pytest.fixture
def new_site(new_database, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL, "dostavka")
    sites = []

    def create(dialect):
        sites.append(Site(new_database(dialect), monkeypatch.setattr))
        return sites[-1]

    yield create
    for site in sites:
        site.close()
