import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ndfold

PACKAGE = Path(ndfold.__file__).parent
LAYERS = [
    "version",
    "collector",
    "system",
    "errors",
    "environment",
    "sizes",
    "transposing",
    "ordering",
    "devices",
    "settings",
    "ir",
    "reductions",
    "backends",
    "storage",
    "monitoring",
    "runtime",
    "stages",
    "plan",
    "forms",
    "sparse",
    "execution",
    "cluster",
    "interop",
    "array",
    "datasets",
    "api",
    "numpy_dispatch",
    "xarray_dispatch",
    "cli",
]
FORBIDDEN = {
    "backends": {"dask", "distributed"},
    "plan": {"dask", "distributed"},
    "sparse": {"dask", "distributed"},
}
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or path.stem[0] != "_"]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


NAMES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    """Those inside functions, and those that only type checkers see, count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in NAMES else node.module for name in submodules)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_point_only_to_earlier_layers(path):
    layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
    for name in imports(path):
        if name.startswith("ndfold."):
            assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), name
        assert not any(name.startswith(banned) for banned in FORBIDDEN.get(layer, ())), name


def test_there_is_no_import_cycle():
    graph = {name: set(imports(path)) - {name} for name, path in NAMES.items()}
    # `dispatch` imports the formats by name.
    formats = {name for name in NAMES if name.startswith("ndfold.storage.formats")}
    graph["ndfold.storage.formats.dispatch"] |= formats - {"ndfold.storage.formats.dispatch"}
    order = list(TopologicalSorter(graph).static_order())
    assert set(NAMES) <= set(order)
