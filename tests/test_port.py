"""All that differs between databases is in `store/dialects/` and `store/drivers/`, so a new one changes no other file."""

import ast
import re
from pathlib import Path

import pytest

import dostavka
from dostavka.store.dialects import DIALECTS

PACKAGE = Path(dostavka.__file__).parent

RULES = {
    "names a database; give Dialect a method or a flag": "^(" + "|".join(DIALECTS) + ")$",
    "has a literal LIMIT; use dialect.limit, dialect.first or sql.exists": r"\bLIMIT\b",
    "has a literal FOR UPDATE; use {lock} or {skip_locked}": r"\bFOR UPDATE\b",
    "has a hint for one planner; use {as_filter}": r"\bIS TRUE\b",
    "updates a queue table without {by_key}": r"^UPDATE \{(inbox|outbox|line\.table)\} (?!\{by_key\})",
}


def texts(source):
    """Each string of a module, with its line. An f-string's fields keep their braces. Docstrings are left out."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            parts = (
                part.value if isinstance(part, ast.Constant) else f"{{{ast.unparse(part.value)}}}"
                for part in node.values
            )
            yield node.lineno, "".join(parts)
            docstrings.update(node.values)  # its pieces are not strings of their own
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.lineno, node.value


def problems(source):
    return [
        f"{line} {problem}"
        for line, text in texts(source)
        for problem, pattern in RULES.items()
        if re.search(pattern, text)
    ]


def test_only_dialects_and_drivers_know_one_database_from_another():
    files = [file for file in PACKAGE.rglob("*.py") if file.parent.name not in ("dialects", "drivers")]
    assert [f"{file}:{problem}" for file in files for problem in problems(file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "source",
    [
        'found = dialect.name == "sqlite"',
        'sql.rows(f"SELECT 1 LIMIT {count}")',
        'sql.run(f"UPDATE {line.table} SET state = 0")',
    ],
)
def test_the_check_notices(source):
    assert len(problems(source)) == 1
