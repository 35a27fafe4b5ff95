"""The library's errors and warnings, in the terms of the command line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import ndfold as nf
from ndfold.errors import Message, Parameter, Remedy

# The commands' words for a parameter, by its name, or for a remedy.
Wording = Mapping[str | Remedy, str]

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

_REMEDIES: Wording = {
    Remedy.SAVE_RESULT: "Raise the limit.",
    Remedy.SAVE_SPARSE_RESULT: "Raise the limit.",
    Remedy.SAVE_INTERMEDIATES: "Raise the limit.",
    Remedy.SHRINK_CHUNKS: "Raise the limit, or use smaller --chunks.",
    Remedy.SHRINK_BLOCKS: "Raise the limit.",  # --chunks is for the output, and no flag sets an input's
    Remedy.FREE_DEVICE_MEMORY: "Free some, or pass --backend llvm.",
    Remedy.SAVE_AS_FLOAT32: "Pass --dtype float32, or use .safetensors.",
}


def message(error: Exception) -> str:
    """The line that reports an error which ends a command."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    text = in_flags(error)
    if not text or not isinstance(error, _EXPECTED):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text


def in_flags(error: Exception) -> str:
    """An error's text, with flags in place of parameters."""
    return _worded(error.args[0], _REMEDIES) if _has_parts(error) else str(error)


@contextmanager
def worded_as(wording: Wording) -> Iterator[None]:
    """Words the errors of a step in which a parameter or a remedy has a flag other than its usual one."""
    try:
        yield
    except Exception as error:
        if _has_parts(error):
            error.args = (_worded(error.args[0], {**_REMEDIES, **wording}),)
        raise


def _has_parts(error: Exception) -> bool:
    return len(error.args) == 1 and isinstance(error.args[0], Message)


def _worded(part: str | Parameter | Remedy, wording: Wording) -> str:
    match part:
        case Message():
            return "".join(_worded(each, wording) for each in part.parts)
        case Parameter():
            return wording.get(part.name) or _flag(part)
        case Remedy():
            return wording[part]
    return part


def _flag(parameter: Parameter) -> str:
    name = parameter.name.replace("_", "-")
    if parameter.value is False:
        return f"--no-{name}"
    if parameter.value is True or parameter.value in (None, ""):
        return f"--{name}"
    return f"--{name} {parameter.value}"
