"""Sparse arrays as sorted lists of coordinates and values."""
