"""Shares the memory of PyTorch, JAX and other DLPack arrays, and ours with them."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any

import numpy as np

from ndfold.ir import dtypes
from ndfold.ir.dtypes import DType
from ndfold.storage.protocol import Values

# From dlpack.h: device types, the type codes that NumPy lacks, and where a tensor's code lies.
_CUDA_DEVICES = (2, 13)
_UNSIGNED = 1
_NARROW_CODES = {
    4: dtypes.BF16,
    10: dtypes.E4M3,
    11: dtypes.E4M3FNUZ,
    12: dtypes.E5M2,
    13: dtypes.E5M2FNUZ,
    14: dtypes.E8M0,
}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_address(capsule, name) + _CODE_OFFSETS[name])


class _Relabelled:
    """Exports a narrow float as unsigned integers of its width, and notes which it was."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.narrow: DType | None = None

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        code = _type_code(capsule)
        self.narrow = _NARROW_CODES.get(code.value)
        if self.narrow is not None:
            code.value = _UNSIGNED
        return capsule


def shared(data: Any, owner: str) -> Values:
    """The memory of a PyTorch, JAX or other DLPack array, as a NumPy or CuPy array."""
    if hasattr(data, "resolve_neg"):  # PyTorch's
        data = data.detach().resolve_conj().resolve_neg()  # DLPack has no gradient and no pending sign
    exporter = _Relabelled(data)
    try:
        device, number = data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else (None, 0)
        if device in _CUDA_DEVICES and number:
            raise ValueError(f"it is on GPU {number}, and a process computes on its first visible GPU")
        values = (importlib.import_module("cupy") if device in _CUDA_DEVICES else np).from_dlpack(exporter)
    except ImportError as error:
        raise TypeError(
            f"{owner} is on a GPU, which needs CuPy. Install ndfold[cuda12] or ndfold[cuda13], "
            "or move it to the CPU."
        ) from error
    except (BufferError, RuntimeError, ValueError) as error:
        raise BufferError(
            f"{owner} cannot be shared through DLPack ({error}). Make it a dense array on the CPU first."
        ) from error
    found: Values = values if exporter.narrow is None else values.view(exporter.narrow)
    return found


def exported(values: Values, **options: Any) -> Any:
    """A capsule that shares a NumPy array's memory. NumPy exports a narrow float only as integers."""
    code = next((code for code, dtype in _NARROW_CODES.items() if dtype == values.dtype), None)
    if code is None:
        return values.__dlpack__(**options)
    capsule = values.view(f"u{values.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = code
    return capsule
