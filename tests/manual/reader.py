"""Follows a page from top to bottom as its reader would: saves files, edits them and types commands."""

import contextlib
import os
import re
from pathlib import Path

from tests.docs import DOCS
from tests.manual.terminal import Terminal

_BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page(name, replacements):
    """A page's text, with the test's own servers and names in place of those that it shows."""
    text = (DOCS / name).read_text()
    for shown, own in replacements.items():
        assert shown in text, f"{name} no longer has {shown}"
        text = text.replace(shown, own)
    return text


class Reader(contextlib.ExitStack):
    """Leaving the `with` block closes the terminals."""

    def __init__(self, folder, python, **variables):
        super().__init__()
        self.folder = folder
        self.environment = os.environ | variables
        self.environment["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
        self.terminals = {}

    def follow(self, text):
        """`sh` blocks install things, which each test does in its own way."""
        for language, title, body in _BLOCK.findall(text):
            if language == "console":
                self._terminal(title.strip()).follow(body)
            elif language in ("python", "diff") and body.startswith("# "):
                name, _, code = body.removeprefix("# ").partition("\n")
                file = self.folder / name
                file.write_text(patched(file.read_text(), code) if language == "diff" else code)

    def _terminal(self, title):
        if title not in self.terminals:
            self.terminals[title] = Terminal(self.folder, self.environment)
            self.callback(self.terminals[title].close)
        return self.terminals[title]


def patched(code, diff):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if line[0] in " -")
    after = "".join(line[1:] for line in lines if line[0] in " +")
    assert code.count(before) == 1, f"a reader could not place this change:\n{diff}"
    return code.replace(before, after)
