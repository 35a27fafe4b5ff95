"""The labels of a grouped quantile: whether they become a list of positions, and reading them for that."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.array.base import ArrayBase
from ndfold.array.computing import computed
from ndfold.array.subscripts import check_fits, memory_limit
from ndfold.execution.pinning import keep_values
from ndfold.forms.buckets import BYTES_PER_GROUP, BYTES_PER_LABEL
from ndfold.forms.digits import digit_bits
from ndfold.forms.groups import Groups
from ndfold.forms.segments import out_of_range
from ndfold.ir.node import require
from ndfold.ir.operations import operate
from ndfold.ir.ops import Op

# Labels. Each block of a list of scattered positions reads most of the array, so a long list is slow.
SHORT_LIST, LONG_LIST = 2**22, 2**25
NARROW_DIGIT, WIDE_DIGIT = 4, 8  # in bits: the least for which counting is possible, and is quick
FEW_QUANTILES = 8  # of groups, by counting, where each has stages of its own


def with_checked_labels(form: Groups) -> Groups:
    if form.is_checked:
        return form
    is_valid = operate(Op.GREATER_EQUAL, form.labels, -1) & operate(Op.LESS, form.labels, form.groups)
    labels = require(is_valid, form.labels, ValueError, out_of_range("One is not", form.groups))
    return replace(form, labels=labels, is_checked=True)


def counts_digits(form: Groups, quantiles: int) -> bool:
    """Whether a few reads to count digits beat a list of positions. Either gives the same bits."""
    labels = math.prod(form.labels.shape)
    if labels <= SHORT_LIST or quantiles > FEW_QUANTILES:
        return False
    bits = digit_bits(math.prod(form.shape) // labels * form.groups, quantiles)
    if 2 * BYTES_PER_LABEL * labels > memory_limit():
        return bits >= NARROW_DIGIT
    if form.known is not None and form.known.ndim == 1 and (form.known[:-1] <= form.known[1:]).all():
        return False
    return bits >= (NARROW_DIGIT if labels > LONG_LIST else WIDE_DIGIT)


def known_labels(data: ArrayBase, form: Groups) -> NDArray[Any]:
    check_fits(
        BYTES_PER_LABEL * math.prod(form.labels.shape) + BYTES_PER_GROUP * form.groups,
        f"To list the elements of {form.groups:,} groups for their quantiles",
        "Take fewer groups or quantiles at a time, with -1 for the other labels.",
    )
    if form.known is not None:
        return form.known
    keep_values([form.labels], [data._expr])
    return np.asarray(computed([type(data)(form.labels)])[0])
