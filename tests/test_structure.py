"""What keeps the source readable and a tool can check. import-linter checks the layers."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [*ROOT.glob("kvpool/**/*.py"), *ROOT.glob("backends/kvpool_backends/**/*.py")]
CLASSES = [
    (path.relative_to(ROOT), node)
    for path in SOURCES
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_every_public_class_says_what_it_is():
    assert len(CLASSES) > 150
    assert [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []


def test_no_class_name_occurs_twice():
    assert [name for name, count in Counter(node.name for _, node in CLASSES).items() if count > 1] == []


def test_only_public_modules_lie_at_the_top():
    public = {"__init__", "backend", "device", "errors", "keys", "layout", "store"}
    assert {path.stem for path in ROOT.glob("kvpool/*.py")} == public
