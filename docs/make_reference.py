"""Writes reference.md from the docstrings. Run `python docs/make_reference.py` after changing one."""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import ndfold as nf
from ndfold.api.tracing import Tile
from ndfold.array.slices import Slices
from ndfold.plan.explain import Explanation

PAGE = Path(__file__).with_name("reference.md")

INTRODUCTION = """\
# Reference

This page lists every public name, for `import ndfold as nf`. Pass arrays by position. For a function's
parameters and an example, call `help`, as in `help(nf.quantile)`. `python docs/make_reference.py` writes the
page from the docstrings.

In a signature, `...` stands for the [keywords that reductions share](reductions.md#arguments):
`keepdims=False, where=None, skipna=False, out=None`."""

# Each topic has the names that `ndfold` imports from these modules.
TOPICS = {
    "Opening and saving": ["files", "datasets"],
    "Computing": ["computing", "clusters", "settings"],
    "Making arrays": ["creation", "grids"],
    "Reductions": ["reductions", "losses"],
    "Sorting and searching": ["sorting", "sets", "nearest", "indexing"],
    "Running totals and windows": ["cumulative", "windows", "gradient"],
    "Elementwise functions": ["elementwise"],
    "Products": ["products"],
    "Shapes and axes": ["views", "rearranging"],
    "Sparse arrays": ["sparse"],
    "Other libraries": ["converting"],
    "Dtypes and constants": ["namespace"],
    "Your own reduction": ["declaring"],
    "Errors": ["errors"],
}
WITH_PARAMETERS = ["Opening and saving", "Computing"]
SHARED_KEYWORDS = ["keepdims", "where", "skipna", "out"]
SECTION_HEADING = re.compile(r"\n\n(\w+)\n-+\n")


def exported():
    """The public names of `ndfold`, under the short name of the module that each comes from, in its order."""
    names = defaultdict(list)
    for statement in ast.parse(inspect.getsource(nf)).body:
        if isinstance(statement, ast.ImportFrom):
            imported = {each.asname for each in statement.names}
            defined = vars(importlib.import_module(statement.module))
            names[statement.module.rpartition(".")[2]] += [name for name in defined if name in imported]
    return names


def members(owner, names=None):
    return {name: getattr(owner, name) for name in names or dir(owner) if not name.startswith("_")}


def sections(name, value):
    """The sections of a NumPy-style docstring by heading. The text before the first is under None."""
    if not value.__doc__:
        raise ValueError(f"{name} is public, and has no docstring.")
    description, *rest = SECTION_HEADING.split(inspect.cleandoc(value.__doc__))
    return {None: description.partition("\n\n>>>")[0], **dict(zip(rest[::2], rest[1::2], strict=True))}


def markdown(text):
    """Text from a docstring, on one line."""
    return " ".join(text.split()).replace("``", "`").replace("`ndfold.", "`nf.")


def arguments(value):
    """A function's signature with no annotations, or nothing for a class or a property."""
    if not inspect.isfunction(value):
        return ""
    parameters = dict(inspect.signature(value).parameters)
    shares = all(name in parameters for name in SHARED_KEYWORDS)
    hidden = ["self", *SHARED_KEYWORDS] if shares else ["self"]
    shown = [each.replace(annotation=each.empty) for name, each in parameters.items() if name not in hidden]
    text = str(inspect.Signature(shown)).replace(", /", "")
    return text.removesuffix(")") + ", ...)" if shares else text


def table(heading, rows):
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
    return "\n".join([f"| {heading} | Description |", "|---|---|", *(f"| {line} |" for line in lines)])


def summaries(values, prefix=""):
    """A table with a row for each name. Names with the same arguments and description share a row."""
    rows = defaultdict(list)
    for name, value in values.items():
        rows[arguments(value), markdown(sections(name, value)[None])].append(prefix + name)
    cells = []
    for (signature, description), (first, *others) in rows.items():
        also = ", and likewise " + " ".join(f"`{name}`" for name in others) if others else ""
        cells.append((f"`{first}{signature}`{also}", description))
    return table("Name", cells)


def entries(section):
    """Each `name : type` line of a docstring's section, with the indented text under it."""
    for head, text in re.findall(r"^(\S.*)((?:\n +.*)*)", section, re.MULTILINE):
        name, _, kind = head.partition(" : ")
        yield name, kind.removesuffix("optional").removesuffix(", "), markdown(text)


def fields(heading, section):
    rows = [
        (f"`{name}`", f"({kind}) {text}".strip() if kind else text) for name, kind, text in entries(section)
    ]
    return table(heading, rows)


def in_full(name, function):
    """A function under a heading of its own, with its parameters, results and errors."""
    found = sections(name, function)
    yield f"### {name}"
    yield f"`nf.{name}{arguments(function)}`"
    yield from map(markdown, found[None].split("\n\n"))
    if "Parameters" in found:
        yield fields("Parameter", found["Parameters"])
    for heading in ("Returns", "Raises"):
        for kind, _, text in entries(found.get(heading, "")):
            yield f"**{heading}** `{kind}`. {text}"


def description(value):
    return "\n\n".join(map(markdown, sections(value.__name__, value)[None].split("\n\n")))


def listed(names):
    return " ".join(f"`{name}`" for name in names)


def topic(title, values):
    constants = [name for name, value in values.items() if not callable(value)]
    if title in WITH_PARAMETERS:
        for name, function in values.items():
            yield from in_full(name, function)
    else:
        yield summaries({name: value for name, value in values.items() if name not in constants})
    if constants:
        yield f"Constants: {listed(constants)}."


def array_class():
    methods = members(nf.Array)
    functions = members(nf)
    shared = [
        name for name in methods if name in functions and methods[name].__doc__ == functions[name].__doc__
    ]
    properties = {name: value for name, value in methods.items() if not callable(value)}
    yield description(nf.Array)
    yield summaries(properties, "x.")
    yield summaries({name: methods[name] for name in methods if name not in [*shared, *properties]}, "x.")
    yield f"These functions are methods too, so `x.sum(axis=0)` is `nf.sum(x, axis=0)`: {listed(shared)}."


def chapters():
    """The paragraphs under each heading of the page."""
    names, found = exported(), {}
    for title, modules in TOPICS.items():
        found[title] = [*topic(title, members(nf, [name for module in modules for name in names[module]]))]
    found["Your own reduction"] += [description(Tile), summaries(members(Tile), "tile.")]
    found["The Array class"] = [*array_class()]
    found["Groups, windows and prefixes"] = [description(Slices), f"Methods: {listed(members(Slices))}."]
    attributes = sections("Explanation", Explanation)["Attributes"]
    found["Plans"] = [description(Explanation), fields("Attribute", attributes)]
    for name in names["api"]:
        module = getattr(nf, name)
        found[f"nf.{name}"] = [description(module), summaries(members(module, module.__all__), f"{name}.")]
    return found


def page():
    found = chapters()
    anchors = {title: re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in found}
    parts = [INTRODUCTION, "\n".join(f"- [{title}](#{anchor})" for title, anchor in anchors.items())]
    for title, paragraphs in found.items():
        parts += [f"## {title}", *paragraphs]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
