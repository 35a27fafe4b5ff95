"""Keeping a sparse file's vectors open from one page to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np

from ndfold.storage.protocol import Handle, Stored, Values

_OPENER = ContextVar[Callable[[Stored], Handle] | None]("what gives a vector's open handle", default=None)


@contextmanager
def kept_open() -> Iterator[None]:
    """What this thread has `loaded` stays open until the end, which raises if a file changed."""
    with ExitStack() as closing:
        closing.callback(
            _OPENER.reset, _OPENER.set(cache(lambda vector: closing.enter_context(vector.open())))
        )
        yield


def loaded(vector: Stored, span: range) -> Values:
    """Part of a vector whose version is recorded already."""
    if (opener := _OPENER.get()) is None:
        return vector.load((span,))
    opener(vector).read((span,), values := np.empty(len(span), vector.dtype))
    return values
