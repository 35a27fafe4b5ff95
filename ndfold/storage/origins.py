"""Where the values of an expression come from, as far as a write needs to know."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from ndfold.errors import FormatError
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes, rewrite
from ndfold.storage.location import Location
from ndfold.storage.protocol import Description, Origin, Stored
from ndfold.storage.variables import Variable

_REARRANGING = (Op.VIEW, Op.GRID, Op.REGROUP, Op.COMPRESS)


def sources_of(*exprs: Expr) -> list[Stored]:
    return [x.attr for x in nodes(*exprs) if x.op is Op.SOURCE]


def origin(expr: Expr, given: Description | None = None) -> Origin:
    if given is not None:
        return Origin(given)
    opened = _opened(expr)
    copied = None if opened is None else opened.description
    return Origin(None, copied, [each.description for each in sources_of(expr)])


def _opened(expr: Expr) -> Variable | None:
    """The array of a file, if `expr` is that or a part of it, as stored or decoded."""
    while expr.op in _REARRANGING:
        expr = expr.args[0]
    sources = sources_of(expr)
    if len(sources) != 1 or not sources[0].description.attrs:
        return None
    found = Variable(sources)
    with suppress(FormatError):  # what cannot be decoded was opened as stored
        if expr.op is Op.SOURCE or _formula(expr) is _formula(found.values()):
            return found
    return None


def _formula(expr: Expr) -> Expr:
    """What an expression does to each value, wherever it moves that. Lists are moved beneath a decoding."""

    def unmoved(x: Expr, args: list[Expr]) -> Expr:
        return args[0] if x.op in _REARRANGING else x.with_args(args, ())

    return rewrite([expr], unmoved)[0]


def may_read(exprs: Iterable[Expr], location: Location) -> bool:
    """Whether computing them may read a file, or anything in a folder."""
    if not location.is_local:  # one object may go by many URLs, so any remote source may be it
        return any(not each.in_memory and not each.files for each in sources_of(*exprs))
    if not os.path.exists(location.path):
        return False
    return any(each.may_read(location.path) for each in sources_of(*exprs))
