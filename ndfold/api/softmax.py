"""Softmax and its logarithm. A slice that fits in a block is read once, and any other twice."""

from __future__ import annotations

import numpy as np

from ndfold.api.reductions import Axis, mask_of
from ndfold.array import ArrayLike, Result, delivered, expression, method
from ndfold.ir import node
from ndfold.ir.functions import exp_nonpositive, widened
from ndfold.ir.node import Expr
from ndfold.reductions.apply import reduced
from ndfold.reductions.entropies import InverseMass, LogMass, Peak


@method
def softmax(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, skipna: bool = False, out: Result | None = None
) -> Result:
    """exp(x) / Σ exp(x) along `axis`. A slice whose largest value is not finite gives NaN.

    Parameters
    ----------
    x : array_like
    axis : None, int or tuple of int
    where : array_like of bool, optional
        Which elements count. The others give 0.
    skipna : bool
        Have a NaN give NaN in its own place only.
    out : numpy.ndarray, optional
        Compute now, into this array, and return it.

    Examples
    --------
    >>> nf.softmax([1000.0, 1000.0, -np.inf]).compute()
    array([0.5, 0.5, 0. ])
    """
    shifted, scale = _shifted(expression(x), InverseMass(), axis, where, skipna)
    return delivered(_or_else(exp_nonpositive(shifted) * scale, where, 0.0), out)


@method
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, skipna: bool = False, out: Result | None = None
) -> Result:
    """x - logsumexp(x) along `axis`, accurate also for the most likely element.

    The parameters are those of `softmax`. An element that `where` excludes gives -inf.

    Examples
    --------
    >>> nf.log_softmax([0.0, -50.0]).compute()
    array([-1.92874985e-22, -5.00000000e+01])
    """
    shifted, log_mass = _shifted(expression(x), LogMass(), axis, where, skipna)
    return delivered(_or_else(shifted - log_mass, where, -np.inf), out)


def _shifted(x: Expr, mass: Peak, axis: Axis, where: ArrayLike, skipna: bool) -> tuple[Expr, Expr]:
    mask = mask_of([x], where, skipna)
    peak, total = (reduced(reduction, [x], mask, axis, keepdims=True) for reduction in (Peak(), mass))
    return widened(x) - peak, total


def _or_else(values: Expr, where: ArrayLike, excluded: float) -> Expr:
    return values if where is None else node.where(expression(where), values, excluded)
