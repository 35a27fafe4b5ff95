"""The errors that ndfold adds to Python's own, and messages that carry their advice as data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class FormatError(ValueError):
    """A file is damaged, or is not in a format that ndfold reads."""


class SourceChangedError(OSError):
    """A file changed after it was opened, or a dask array's chunk changed when it was computed again."""


class MemoryLimitError(MemoryError):
    """A plan cannot run within the memory limit. Raised before any work starts."""


class ClusterError(RuntimeError):
    """A cluster cannot be started, or one of its processes cannot run this ndfold."""


class ImplicitComputeError(RuntimeError):
    """A call such as ``np.asarray(x)`` would compute a lazy array while `prevent_unpack` is set."""


class UnsupportedError(TypeError):
    """ndfold has no such dtype or argument. Where dask.array has, the call is left to it."""


class BackendError(RuntimeError):
    """The chosen backend cannot run here."""


@dataclass(frozen=True)
class Parameter:
    """A parameter that a message names. A `value` is the one to pass, and "" leaves it to the user."""

    name: str
    value: bool | int | str | None = None
    wording: str | None = None  # how the message puts it, if not as code

    def __str__(self) -> str:
        return self.wording or (self.name if self.value is None else f"{self.name}={self.value}")


class Remedy(Enum):
    """Advice that only a caller in Python can follow."""

    SAVE_RESULT = "Write it to a file with nf.save instead."
    SAVE_SPARSE_RESULT = "Write them to a .zarr file with nf.save instead."
    SAVE_INTERMEDIATES = "Raise the limit, or nf.save those and open them again."
    SHRINK_BLOCKS = "Raise the limit, or choose smaller blocks with chunks=."
    SHRINK_CHUNKS = "Raise the limit, or use smaller chunks=."
    FREE_DEVICE_MEMORY = "Free some, use smaller chunks=, or choose backend='llvm'."
    SAVE_AS_FLOAT32 = "Save x.astype('float32'), or use .safetensors."
    OPEN_AS_ARRAY = "Open it with nf.open."
    DECODE = "Open them with decode=True."
    JOIN_IN_ORDER = "To join files in the order given, use nf.open, or xr.concat."
    JOIN_UNNAMED_AXES = "nf.open joins such arrays in order."
    JOIN_OTHER_NAMES = "nf.open_all gives each under its own, and nf.concat joins any arrays."
    MAKE_ARRAYS_AGREE = "Open them one by one, make them agree, and join them with nf.concat."
    MAKE_DATASETS_AGREE = "Open them one by one, and make them agree before xr.concat."
    CUT_DATASETS = "Leave one out, or open them one by one, and cut or regrid them before xr.concat."
    SORT_DATASETS = "Open them one by one, and sort them before xr.concat."

    def __str__(self) -> str:
        return self.value


class Message(str):
    """The text of an error or a warning, which keeps the parts that it was joined from.

    Any exception takes one in place of a string, and pickles with it. The command line words each
    parameter and remedy in terms of its own flags.

    >>> error = FileExistsError(Message("x.npy exists. Pass ", Parameter("overwrite", True), "."))
    >>> print(error)
    x.npy exists. Pass overwrite=True.
    >>> error.args[0].parts[1].name
    'overwrite'
    """

    parts: tuple[str | Parameter | Remedy, ...]

    def __new__(cls, *parts: str | Parameter | Remedy) -> Message:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message
