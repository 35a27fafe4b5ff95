"""The library's errors and warnings, in the terms of the command line."""

from __future__ import annotations

import ndfold as nf

_EXPECTED = (
    OSError,
    ValueError,
    TypeError,
    OverflowError,
    MemoryError,
    ImportError,
    Warning,
    nf.BackendError,
    nf.ClusterError,
)

# Whole phrases, since a message also quotes paths, such as name=a/part.npy.
_IN_FLAGS = {
    "pass overwrite=True": "pass --overwrite",
    "pass replace=True": "pass --replace",
    "so a name is needed": "so --name is needed",
    "needs a value": "needs --value",
    "memory_limit is": "--memory-limit is",
    "memory_limit must": "--memory-limit must",
    "Write it to a file with nf.save instead": "Raise the limit",
    ", or nf.save those and open them again": "",
    # These two mean the blocks of an input, which no flag sets.
    ", or choose smaller blocks with chunks=": "",
    ", use smaller chunks=, or choose backend='llvm'": ", or pass --backend llvm",
    " chunks=.": " --chunks.",
    "chunks must": "--chunks must",
    "Pass stack=True": "Pass --stack",
    "pass offset=0": "pass --offset 0",
    " decode=False": " --no-decode",
    "pass ignore_index=": "pass --ignore-index",
    "by name=": "by --out-name",
    "k must be from": "--k must be from",
    "Save x.astype('float32')": "Pass --dtype float32",
}


def message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    text = str(error)
    if not text or not isinstance(error, _EXPECTED):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    for python, flags in _IN_FLAGS.items():
        text = text.replace(python, flags)
    return text
