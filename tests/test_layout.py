"""The rules of `docs/development.md` on who may import and use what."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import precision_guard

ROOT = Path(precision_guard.__file__).parent
ORDER = ["_torch_internals", "_numerics", "_model", "_rollback", "_tape", "_policy", "_cures", "_options", "_probes"]
ORDER += ["_diagnosis", "_reporting", "_engine"]
INTERNALS = {ROOT / "_torch_internals.py", ROOT / "_adapters" / "lightning" / "internals.py"}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("part", ORDER)
def test_the_engine_imports_no_lightning_and_nothing_below_itself(part):
    paths = [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        for package, *rest in imports(path):
            assert "lightning" not in package, path
            assert package != "precision_guard" or rest[0] in ORDER[: ORDER.index(part) + 1], (path, rest)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_other_packages_stay_in_two_files():
    paths = set(ROOT.rglob("*.py")) - INTERNALS
    attributes = [(path, node) for path in paths for node in nodes(path) if isinstance(node, ast.Attribute)]
    ours = {node.attr for _, node in attributes if getattr(node.value, "id", None) == "self"} | {"_asdict", "_replace"}
    assert [
        (path.name, node.attr) for path, node in attributes if is_private(node.attr) and node.attr not in ours
    ] == []
    foreign = [name for path in paths for name in imports(path) if name[0] != "precision_guard"]
    assert [name for name in foreign if any(map(is_private, name))] == []


def test_a_private_name_that_torch_lacks_fails_only_where_it_is_used(monkeypatch):
    source = (ROOT / "_torch_internals.py").read_text()
    names = re.findall(r'_find\("(torch[\w.]*):(\w+)"', source)
    with monkeypatch.context() as patch:
        for module, name in names:
            patch.delattr(pkgutil.resolve_name(module), name)
        exec(source, internals := {})
    assert (len(names) > 10, internals["flatten"]([torch.ones(2, 2), torch.ones(1)]).shape) == (True, (5,))
    with pytest.raises(RuntimeError, match=r"has no torch\S*_push_mode"):
        internals["enter_for_this_node"](None)
