"""Zarr v2 and v3.

The zarr library checks metadata, names chunks and runs codecs. The files are read and written
here, because the library neither tells when a chunk changed nor replaces an array as a whole.
`opening.py` reads a store and `creating.py` saves to one.
"""
