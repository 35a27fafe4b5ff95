import ast
from graphlib import TopologicalSorter
from pathlib import Path

import ndfold

ROOT = Path(ndfold.__file__).parent.parent
FORMATS = "ndfold.storage.formats"


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported(path, modules):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_import_cycle():
    paths = {module_name(p): p for part in ("storage", "cli") for p in (ROOT / "ndfold" / part).rglob("*.py")}
    graph = {name: set(imported(path, paths)) for name, path in paths.items()}
    # `dispatch` imports the formats by name.
    dispatch = f"{FORMATS}.dispatch"
    graph[dispatch] |= {name for name in paths if name.startswith(FORMATS)} - {dispatch}
    TopologicalSorter(graph).prepare()
