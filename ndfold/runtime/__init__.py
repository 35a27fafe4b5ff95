"""Running plans: Dask graphs, what workers do, and writes."""
