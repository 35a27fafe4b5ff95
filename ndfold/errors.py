"""The errors that ndfold adds to Python's own."""


class FormatError(ValueError):
    """A file is damaged, or is not in a format that ndfold reads."""


class SourceChangedError(OSError):
    """A file changed between being opened and being read."""


class MemoryLimitError(MemoryError):
    """A plan cannot run within the memory limit. Raised before any work starts."""


class ClusterError(RuntimeError):
    """A cluster cannot be started, or one of its processes cannot run this ndfold."""


class ImplicitComputeError(RuntimeError):
    """Something tried to compute a lazy array unasked, while `prevent_unpack` is set."""


class BackendError(RuntimeError):
    """The chosen backend cannot run here."""
