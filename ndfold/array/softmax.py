"""Softmax and its logarithm. A slice that fits in a block is read once, and any other twice."""

from __future__ import annotations

from typing import Self

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, Axis, Out, expression, lazy_or_stored
from ndfold.array.reductions import mask_of
from ndfold.ir import node
from ndfold.ir.functions import exp_nonpositive, widened
from ndfold.ir.node import Expr
from ndfold.reductions.apply import reduced
from ndfold.reductions.entropies import InverseMass, LogMass, Peak


class Softmax(ArrayBase):
    def softmax(
        self, axis: Axis = -1, *, where: ArrayLike = None, skipna: bool = False, out: Out | None = None
    ) -> Self | Out:
        """exp(x) / Σ exp(x) along `axis`. A slice whose largest value is not finite gives NaN.

        Parameters
        ----------
        x : array_like
        axis : None, int or tuple of int
        where : array_like of bool, optional
            Which elements count. The others give 0.
        skipna : bool
            Leave NaN out of the sum, so that only its own place in the result is NaN.
        out : numpy.ndarray, optional
            Compute now, into this array, and return it.

        Examples
        --------
        >>> nf.softmax([1000.0, 1000.0, -np.inf]).compute()
        array([0.5, 0.5, 0. ])
        """
        shifted, scale = _shifted(self._expr, InverseMass(), axis, where, skipna)
        return lazy_or_stored(type(self), _or_else(exp_nonpositive(shifted) * scale, where, 0.0), out)

    def log_softmax(
        self, axis: Axis = -1, *, where: ArrayLike = None, skipna: bool = False, out: Out | None = None
    ) -> Self | Out:
        """x - logsumexp(x) along `axis`, accurate also for the most likely element.

        The parameters are those of `softmax`. An element that `where` excludes gives -inf.

        Examples
        --------
        >>> nf.log_softmax([0.0, -50.0]).compute()
        array([-1.92874985e-22, -5.00000000e+01])
        """
        shifted, log_mass = _shifted(self._expr, LogMass(), axis, where, skipna)
        return lazy_or_stored(type(self), _or_else(shifted - log_mass, where, -np.inf), out)


def _shifted(x: Expr, mass: Peak, axis: Axis, where: ArrayLike, skipna: bool) -> tuple[Expr, Expr]:
    mask = mask_of([x], where, skipna)
    peak, total = (reduced(reduction, [x], mask, axis, keepdims=True) for reduction in (Peak(), mass))
    return widened(x) - peak, total


def _or_else(values: Expr, where: ArrayLike, excluded: float) -> Expr:
    return values if where is None else node.where(expression(where), values, excluded)
