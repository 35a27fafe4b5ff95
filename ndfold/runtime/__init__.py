"""The Dask graph, the schedulers that run it, and what any task needs."""
