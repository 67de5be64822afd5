"""The library's stack with every check for an observer compiled out: the baseline for telemetry that is off."""

import ast
import importlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader


def is_observer(node):
    return "observer" in (getattr(node, "attr", None), getattr(node, "id", None))


class WithoutObserver(ast.NodeTransformer):
    """Keeps the branch that runs when there is no observer, and nothing of the choice."""

    def branch(self, node):
        self.generic_visit(node)
        if not (isinstance(node.test, ast.Compare) and is_observer(node.test.left)):
            return node
        return (node.body if isinstance(node.test.ops[0], ast.Is) else node.orelse) or ast.Pass()

    visit_If = visit_IfExp = branch

    def visit_Assign(self, node):
        return None if is_observer(node.value) else self.generic_visit(node)


class Loader(SourceFileLoader):
    def get_code(self, name):
        tree = ast.parse(self.get_data(self.path))
        if name != "dostavka.declarations.declaration":
            tree = ast.fix_missing_locations(WithoutObserver().visit(tree))
            assert not any(map(is_observer, ast.walk(tree))), f"{name} uses its observer in a new way"
        return compile(tree, self.path, "exec")


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name.startswith(
            ("dostavka.handling.", "dostavka.intake.", "dostavka.publishing.", "dostavka.relay.")
        ) and (spec := PathFinder.find_spec(name, path)):
            spec.loader = Loader(name, spec.origin)
            return spec
        return None


assert "dostavka" not in sys.modules, "the engine was imported with its checks"
sys.meta_path.insert(0, Finder)
library = importlib.import_module("benchmarks.stacks.library")


def __getattr__(name):
    return getattr(library, name)
