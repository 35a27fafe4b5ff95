"""Parquet and Arrow's own files, through pyarrow.

pyarrow reads a row group or a record batch only from its start, and either may be most of a file. So the
headers that say where rows lie are read here, and pyarrow is given just those bytes.
"""

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise ImportError("Parquet and Arrow need pyarrow. Run: pip install 'ndfold[arrow]'") from error
