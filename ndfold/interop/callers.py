"""Which library is calling. Dask and xarray expect different answers from the same methods."""

import sys


def asker(depth: int = 1, package: str = "dask.array.") -> str | None:
    """The name of the function that called the caller, if that function is in `package`."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # the stack is not so deep
        return None
    return frame.f_code.co_name if frame.f_globals.get("__name__", "").startswith(package) else None
