"""Telling CuPy arrays from NumPy's, and copying between them, without importing CuPy."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def on_device(values: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(values, getattr(cupy, "ndarray", ()))


def to_host(values: Any) -> Any:
    return values.get() if on_device(values) else values


def assign(target: Any, values: Any) -> None:
    """``target[...] = values``, wherever each of them is."""
    if not on_device(target):
        values = to_host(values)
    elif isinstance(values, np.ndarray):
        values = sys.modules["cupy"].asarray(np.asarray(values, target.dtype), blocking=True)
    target[...] = values


def settle(values: object) -> None:
    """Wait for work that any stream may still be doing on `values`."""
    if on_device(values):
        values.device.synchronize()  # type: ignore[attr-defined]
