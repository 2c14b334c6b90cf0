"""A name stands for one type in the whole package, so that a search for it finds one thing."""

import ast
import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "nemo_kd"
CAMEL_CASE = re.compile(r"_*[A-Z]\w*[a-z]\w*")


def types_in(source):
    """Its classes, wherever they stand, and its aliases. A `TypeVar` is no type of its own."""
    module = ast.parse(source)
    yield from (node.name for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    guarded = [inner for node in module.body if isinstance(node, ast.If) for inner in node.body]
    for node in [*module.body, *guarded]:
        if isinstance(node, ast.Assign | ast.AnnAssign) and "TypeVar(" not in ast.unparse(node):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = (name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
            yield from filter(CAMEL_CASE.fullmatch, names)


def test_classes_and_aliases_are_found():
    source = "Row, _Pair = dict, tuple\nLIMIT = 3\nItem = TypeVar('Item')\ndef make():\n    class Inner: ..."
    assert sorted(types_in(source)) == ["Inner", "Row", "_Pair"]


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for file in sorted(PACKAGE.rglob("*.py")):
        for name in types_in(file.read_text(encoding="utf-8")):
            homes[name.lstrip("_")].append(str(file.relative_to(PACKAGE)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
