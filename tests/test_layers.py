"""The table in docs/architecture.md is true."""

import ast
import re

from tests.conftest import REPOSITORY

PACKAGE = REPOSITORY / "meds_lightning"


def imported_layers(path):
    """Those that the module imports as it loads."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("meds_lightning"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_a_layer_imports_only_from_those_above_it():
    page = (REPOSITORY / "docs" / "architecture.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page.split("## Layers")[1].split("\n## ")[0], re.MULTILINE)
    layers = re.findall(r"`(\w+)/?`", " ".join(cells))
    upward = [
        (str(path.relative_to(PACKAGE)), imported)
        for path in PACKAGE.rglob("*.py")
        if not (layer := path.relative_to(PACKAGE).with_suffix("").parts[0]).startswith("__")
        for imported in imported_layers(path)
        if layers.index(imported) > layers.index(layer)
    ]
    assert upward == []
