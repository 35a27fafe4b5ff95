"""Which library is calling. Dask and xarray expect different answers from the same methods."""

import inspect


def asker(depth: int = 1, package: str = "dask.array.") -> str | None:
    """The name of the function that called the caller, if that function is in `package`."""
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back  # None, where the stack is not so deep
    return frame.f_code.co_name if frame and frame.f_globals.get("__name__", "").startswith(package) else None
