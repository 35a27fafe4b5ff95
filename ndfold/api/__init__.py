"""The public functions, a file per topic."""

# These add methods, and have no function to export.
from ndfold.api import (
    dask_collection as dask_collection,
    notebook as notebook,
    numpy_functions as numpy_functions,
    numpy_ufuncs as numpy_ufuncs,
)
