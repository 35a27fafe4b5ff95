"""Benchmarks, a file per topic. Run them with ``python -m benchmarks``."""
