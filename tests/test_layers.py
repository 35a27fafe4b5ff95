import ast
from pathlib import Path

import pytest

import ndfold

PACKAGE = Path(ndfold.__file__).parent
LAYERS = [
    "version",
    "errors",
    "environment",
    "sizes",
    "devices",
    "settings",
    "ir",
    "reductions",
    "storage",
    "backends",
    "monitoring",
    "plan",
    "runtime",
    "stages",
    "sparse",
    "execution",
    "cluster",
    "interop",
    "array",
    "api",
    "cli",
]
FORBIDDEN = {"backends": {"ndfold.storage", "dask", "distributed"}, "plan": {"dask", "distributed"}}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or path.stem[0] != "_"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_only_to_earlier_layers(path):
    layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
    for name in imports(path):
        if name.startswith("ndfold."):
            assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), name
        assert not any(name.startswith(banned) for banned in FORBIDDEN.get(layer, ())), name
