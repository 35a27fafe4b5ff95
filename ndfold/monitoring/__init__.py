"""Watching computations: counters, a progress bar and the dashboard."""
