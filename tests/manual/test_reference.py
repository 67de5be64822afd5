"""Every name that users import is in the reference, and ruff requires its docstring."""

import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dostavka
from tests.docs import DOCS

ROOT = DOCS.parent
PUBLIC_MODULES = [
    "dostavka",
    "dostavka.console",
    "dostavka.django.models",
    "dostavka.envelopes",
    "dostavka.errors",
    "dostavka.integrations.alembic",
    "dostavka.operations",
    "dostavka.operations.processors",
    "dostavka.processors",
    "dostavka.telemetry",
    "dostavka.testing",
    "dostavka.webhooks",
    "dostavka.webhooks.django",
]
# Importing it needs Django's settings. It defines a model, and exports one function from elsewhere.
DJANGO_MODELS = {"dostavka.django.models", "dostavka.integrations.django.bulk"}


def defining_modules(public_module):
    """The modules that define its exported functions and classes, and those classes' bases."""
    if public_module == "dostavka.django.models":
        return DJANGO_MODELS
    module = importlib.import_module(public_module)
    if not hasattr(module, "__all__"):
        return {public_module}
    found = set()
    for name in module.__all__:
        exported = getattr(module, name)
        if inspect.isclass(exported):
            found |= {base.__module__ for base in exported.__mro__}
        elif inspect.isfunction(exported):
            found.add(exported.__module__)
    return {name for name in found if name.startswith("dostavka.")}


def test_ruff_requires_docstrings_wherever_an_exported_name_is_defined(tmp_path):
    public = set().union(*map(defining_modules, PUBLIC_MODULES))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for module in [*public, "dostavka.store.inbox"]:
        file = tmp_path / "src" / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("def undocumented() -> None:\n    pass\n")

    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--output-format=json", "src"]
    findings = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)

    files = [Path(one["filename"]).relative_to(tmp_path / "src") for one in findings if one["code"] == "D103"]
    assert {".".join(file.with_suffix("").parts) for file in files} == public


def test_the_reference_shows_exactly_the_public_modules():
    pages = "\n".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    assert sorted(re.findall(r"^::: (dostavka\S*)$", pages, re.MULTILINE)) == PUBLIC_MODULES


def test_the_main_page_lists_every_top_level_name():
    page = (DOCS / "reference/dostavka.md").read_text()
    assert sorted(re.findall(r"^ +- (\w+)$", page, re.MULTILINE)) == dostavka.__all__


@pytest.mark.parametrize("folder", ["docs", "examples"])
def test_the_manual_and_the_examples_import_only_from_public_modules(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.suffix in (".md", ".py")]
    imported = set(re.findall(r"from (dostavka\S*) import", "\n".join(map(Path.read_text, files))))
    packages = {"dostavka.django", "dostavka.integrations"}  # for `service` and `alembic`
    assert imported - packages <= set(PUBLIC_MODULES)
