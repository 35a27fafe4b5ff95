"""The hooks through which NumPy, DLPack and users of the Array API reach an array."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ndfold.array.base import ArrayBase, takes_priority, wraps_arrays
from ndfold.array.dask_fallback import in_dask, ours_or_dasks
from ndfold.interop import dlpack

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

# Where results arrive. The processor that computes them is chosen for each plan, not for each array.
DEVICE = "cpu"
_DLPACK_DEVICE = (1, 0)  # kDLCPU

# NumPy's dispatch tables (NEP 18 and NEP 13), which `ndfold.numpy_dispatch` fills. A ufunc's key includes
# the name of its method, such as "reduce".
NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
NUMPY_UFUNCS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {}
# The ufuncs of scipy.special go by name, since it is slow to import.
SPECIAL_UFUNCS: dict[str, Callable[..., Any]] = {}


def _special(ufunc: np.ufunc, method: str) -> Callable[..., Any] | None:
    is_scipys = getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc
    ours = SPECIAL_UFUNCS.get(ufunc.__name__)
    return partial(ours, ufunc) if ours and is_scipys and method == "__call__" else None


def check_device(device: str | None) -> None:
    if device not in (None, DEVICE):
        raise ValueError(
            f"device must be None or {DEVICE!r}, not {device!r}. "
            "To compute on a GPU, use nf.options(backend='cuda')."
        )


class Protocols(ArrayBase):
    _namespace: ClassVar[ModuleType]

    @classmethod
    def _register_namespace(cls, namespace: ModuleType) -> None:
        cls._namespace = namespace

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], kwargs: dict[str, Any], /
    ) -> Any:
        if any(map(wraps_arrays, types)):
            return NotImplemented
        if function not in NUMPY_FUNCTIONS:
            return in_dask(function, *args, **kwargs)
        return ours_or_dasks(NUMPY_FUNCTIONS[function], function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        ours = NUMPY_UFUNCS.get((ufunc, method)) or _special(ufunc, method)
        if any(map(takes_priority, (*inputs, *options.get("out", ())))):
            return NotImplemented
        if "out" in options:
            if ufunc.nout > 1:
                raise TypeError(f"{ufunc.__name__} on a lazy array does not take out=. Use nf.store.")
            [options["out"]] = options["out"]
        if method != "__call__" and ours is None:
            advice = "Use groupby to combine elements by a label, or call .compute() first."
            raise TypeError(f"The method {method!r} of numpy.{ufunc.__name__} has no lazy form. {advice}")
        if ours is None:
            return in_dask(ufunc, *inputs, **options)
        if method != "__call__":
            return ours(*inputs, **options)
        return ours_or_dasks(ours, ufunc, *inputs, **options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(
                f"api_version must be None or one of {', '.join(API_VERSIONS)}, not {api_version!r}."
            )
        return self._namespace

    @property
    def device(self) -> str:
        """Always "cpu", where results arrive. The `backend` option says whether a GPU computes them."""
        return DEVICE

    def to_device(self, device: str, /, *, stream: None = None) -> Self:
        """The array itself, since there is one device."""
        check_device(device)
        if stream is not None:
            raise ValueError(f"stream must be None on device {DEVICE!r}, not {stream!r}.")
        return self

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Compute the array, and hand over the result."""
        if copy is False:
            raise BufferError(
                "A lazy array has no memory to share. Leave out copy=False, and it is computed."
            )
        return dlpack.exported(np.asarray(self), stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return _DLPACK_DEVICE
