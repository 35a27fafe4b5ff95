"""How an array looks in a notebook."""

from __future__ import annotations

from ndfold.array import Array, method
from ndfold.ir.rewriting import nodes
from ndfold.monitoring.summary import short_list
from ndfold.plan.explain import html_table
from ndfold.sizes import size_text
from ndfold.storage.protocol import Stored


def as_html(x: Array) -> str:
    """The array's shape, dtype, size and sources. Nothing is planned or read."""
    labels = dict.fromkeys(expr.attr.label for expr in nodes(x._expr) if isinstance(expr.attr, Stored))
    rows = [("shape", str(x.shape)), ("dtype", str(x.dtype)), ("size", size_text(x.nbytes))]
    rows += [("" if n else "sources", label) for n, label in enumerate(short_list(list(labels)))]
    return html_table("ndfold.Array", rows)


method(as_html, "_repr_html_")
