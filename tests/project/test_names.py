"""A search for a type's name finds one type."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for folder in "packattn", "emulator", "bench", "examples":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    files[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert files["Layout"] == ["packattn/layout.py"]
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
