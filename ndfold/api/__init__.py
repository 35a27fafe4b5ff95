"""The public functions, a file per topic."""
