"""NumPy's functions and ufuncs on lazy arrays. Each module registers its own when it is imported."""
