"""NumPy's .npy format."""

from __future__ import annotations

import errno
import io
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from numpy.lib import format as npy_format

from ndfold.errors import FormatError
from ndfold.expr.dtypes import DType, supported
from ndfold.expr.indexing import Shape, checked_shape, dense_strides
from ndfold.sizes import size_text
from ndfold.storage.publish import published
from ndfold.storage.strided_file import StridedFile, Version

MAGIC = b"\x93NUMPY"
MAX_HEADER = 10_000  # NumPy's own limit. A numeric array of rank 32 needs under 1,000 bytes.


def members(file: BinaryIO, path: str, label: str) -> dict[str, StridedFile]:
    version = Version.of(file.fileno())
    head = io.BytesIO(file.read(MAX_HEADER))
    try:
        major, minor = npy_format.read_magic(head)
        if major not in (1, 2, 3) or minor:
            raise ValueError(f"format version {major}.{minor} is unknown")
        # Version 3 differs from 2 only in the encoding of field names, which numbers lack.
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran, dtype = read(head)
        shape = checked_shape(shape, itemsize=max(dtype.itemsize, 1))
    except Exception as error:  # Python's parser refuses text with many errors, even MemoryError
        cause = str(error)[:200] or "it cannot be parsed"
        raise FormatError(f"{label}: the .npy header is damaged or truncated ({cause}).") from None
    if dtype.hasobject:
        raise FormatError(f"{label} holds pickled Python objects, which ndfold never loads.")
    if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names:
        raise FormatError(
            f"{label} holds 2-byte values of no recorded type, which is how NumPy saves bfloat16. "
            "Save them as float32, or in a .safetensors file."
        )
    try:
        supported(dtype, label)
    except TypeError as error:
        raise FormatError(str(error)) from None
    declared, held = math.prod(shape) * dtype.itemsize, version.size - head.tell()
    if held != declared:
        cause = "is truncated" if held < declared else "has data past its end"
        raise FormatError(
            f"{label} {cause}, or its header is wrong: shape {shape} of {dtype} takes "
            f"{declared:,} bytes, and the file holds {held:,}."
        )
    name = os.path.splitext(os.path.basename(label))[0]
    return {
        name: StridedFile(path, head.tell(), shape, dtype, _strides(shape, dtype, fortran), version, label)
    }


def _strides(shape: Shape, dtype: DType, fortran: bool) -> tuple[int, ...]:
    order = range(len(shape))[:: -1 if fortran else 1]
    return tuple(dtype.itemsize * stride for stride in dense_strides(shape, order))


@contextmanager
def create(label: str, shape: Shape, dtype: DType, fortran: bool, overwrite: bool) -> Iterator[StridedFile]:
    """A target to fill, which becomes the file `label` if the block ends without an error."""
    if dtype.kind == "V":
        raise TypeError(f"{label}: .npy cannot record the dtype {dtype}. Save x.astype('float32').")
    header = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
    npy_format.write_array_header_1_0(header, fields)
    size = header.tell() + math.prod(shape) * dtype.itemsize
    with published(label, overwrite) as draft:
        free = shutil.disk_usage(draft).free
        if size > free:
            raise OSError(
                errno.ENOSPC, f"Needs {size_text(size)}, and the disk has {size_text(free)} free", label
            )
        os.truncate(draft, size)
        yield StridedFile(draft, header.tell(), shape, dtype, _strides(shape, dtype, fortran), None, label)
        # The header goes last, so the draft that a killed process leaves does not open.
        with open(draft, "r+b") as file:
            file.write(header.getvalue())
