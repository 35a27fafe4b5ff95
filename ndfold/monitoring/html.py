"""Figures as a table for a notebook."""

from collections.abc import Iterable
from html import escape


def html_table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    """Named lines of plain text, for a notebook, whose theme gives the colours."""
    left = 'style="text-align: left"'
    body = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(text)}</td></tr>" for name, text in rows
    )
    head = f'<tr><th colspan="2" {left}>{escape(title)}</th></tr>'
    # The classes keep Jupyter from typesetting what stands between two dollar signs in a name.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
