"""Backends run a program on one block. They know nothing of storage or of Dask."""
