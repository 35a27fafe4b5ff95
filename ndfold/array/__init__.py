"""The lazy array: the class, its methods, views and assignment."""

from ndfold.array.base import ArrayLike as ArrayLike, Axis as Axis, expression as expression
from ndfold.array.lazy import Array as Array, array_of as array_of, as_lazy as as_lazy
