"""From expressions to passes, blocks and tasks. Planning reads no data and uses no Dask."""
