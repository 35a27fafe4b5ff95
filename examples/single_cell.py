"""Filter and normalise the counts in an AnnData file of any size, and average variable genes by cluster."""

import argparse

import numpy as np

import ndfold as nf


def cluster_means(path, clusters="cluster", min_genes=200, min_cells=3, top=2000):
    """The numbers of the `top` most variable genes, and each cluster's mean of them."""
    counts, labels = nf.open(path, "X"), nf.open(path, f"obs/{clusters}/codes").compute()
    genes_seen, cells_seen = nf.compute(counts.count_nonzero(axis=1), counts.count_nonzero(axis=0))
    cells, genes = np.flatnonzero(genes_seen >= min_genes), np.flatnonzero(cells_seen >= min_cells)
    counts = counts[cells][:, genes].astype(nf.float32)

    total = counts.sum(axis=1, keepdims=True).compute()
    logged = nf.log1p(counts * (1e4 / np.maximum(total, 1)))

    mean, variance = nf.compute(logged.mean(axis=0), logged.var(axis=0))
    variable = np.sort(np.argsort(-variance / np.where(mean > 0, mean, 1), stable=True)[:top])
    return genes[variable], logged[:, variable].groupby(labels[cells]).mean().compute()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", help="an .h5ad file or an AnnData Zarr store, with counts of cells by genes in X"
    )
    parser.add_argument("--clusters", default="cluster", help="a categorical column of obs")
    parser.add_argument("--min-genes", type=int, default=200, help="leave out the cells that have fewer")
    parser.add_argument("--min-cells", type=int, default=3, help="leave out the genes that fewer cells have")
    parser.add_argument("--top", type=int, default=2000, help="how many variable genes to keep")
    genes, means = cluster_means(**vars(parser.parse_args()))
    for cluster, row in enumerate(means):
        print(f"cluster {cluster}: gene {genes[row.argmax()]} is highest, at {row.max():.4f}")
