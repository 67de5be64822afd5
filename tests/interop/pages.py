"""Runs the pages under docs/systems against a test's own service, exchanges and queues."""

import re
import sys
import types

from tests.docs import Page
from tests.waiting import until

# The pages' names for exchanges and queues, which tests that share a broker must not share.
_BROKER_NAMES = re.compile(r'(exchange=|queue=|"queue": |routing_key=(?="mail")|RabbitQueue\()"(?=\w)')


class System:
    """A page, and the `service` that its examples import from `app`. Order "42" is in its database."""

    def __init__(self, world, folder, monkeypatch, name="billing"):
        self.world = world
        self.service = world.service(name)
        self._folder = folder
        self._monkeypatch = monkeypatch
        world.query(self.service, "CREATE TABLE orders (id varchar(20) PRIMARY KEY, status varchar(40))")
        world.query(self.service, "INSERT INTO orders VALUES ('42', 'new')")
        self._module("app").service = self.service

    def page(self, name, **variables):
        namespace = self.world.namespace
        page = Page(f"systems/{name}.md", self._folder, **variables)
        for file, code in page.files.items():
            code = _BROKER_NAMES.sub(rf'\1"{namespace}-', code).replace('"dostavka"', f'"{namespace}"')
            page.files[file] = code
            page.write(file, code)
        for variable, value in variables.items():
            self._monkeypatch.setenv(variable, value)
        return page

    def load(self, page, file):
        """Import one of a page's files into this process."""
        module = self._module(file.removesuffix(".py"))
        exec(compile(page.files[file], file, "exec"), vars(module))
        return module

    def _module(self, name):
        module = types.ModuleType(name)
        self._monkeypatch.setitem(sys.modules, name, module)
        return module

    def status(self):
        return self.world.query(self.service, "SELECT status FROM orders WHERE id = '42'")[0][0]

    def expect(self, status):
        errors = "SELECT error FROM dostavka_inbox"
        until(lambda: self.status() == status, 30, lambda: self.world.query(self.service, errors))
