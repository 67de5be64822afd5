"""Prints a pin for the oldest release of each library that `pyproject.toml` allows. Needs nothing installed."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"


def pins():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [needs for extra, needs in project["optional-dependencies"].items() if extra != "dev"]
    for requirements in [project["dependencies"], *extras]:
        for requirement in requirements:
            if found := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement):
                yield f"{found[1]}=={found[2]}"


if __name__ == "__main__":
    print(*pins(), sep="\n")
