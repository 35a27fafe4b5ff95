"""k-means on an embeddings file of any size, by Lloyd's algorithm."""

import argparse

import numpy as np

import ndfold as nf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("embeddings", help="a file with a row for each item")
parser.add_argument("labels", help="the file to make, with each item's cluster")
parser.add_argument("--name", help="which tensor, if the file holds several")
parser.add_argument("-k", type=int, default=8, help="how many clusters")
parser.add_argument("--rounds", type=int, default=20, help="the most times that the centres move")
args = parser.parse_args()

x = nf.open(args.embeddings, args.name)
if x.ndim != 2 or not 0 < args.k <= len(x):
    parser.error(f"the embeddings have shape {x.shape}, and need to be a matrix of {args.k} or more rows")
x = x.astype(nf.float32)


def nearest(centres):
    _, found = nf.nearest(centres, x, k=1, metric="euclidean")
    return found[:, 0]


centres = x[np.linspace(0, len(x) - 1, args.k, dtype=int)].compute()
for _ in range(args.rounds):
    # One read finds the labels and the means. An empty cluster has a mean of NaN.
    means = x.groupby(nearest(centres), groups=args.k).mean().compute()
    before, centres = centres, np.where(np.isnan(means), centres, means)
    if np.array_equal(before, centres):
        break

nf.save(nearest(centres), args.labels)
labels = nf.open(args.labels)
distances = nf.euclidean_distance(x, x.groupby(labels, groups=args.k).mean()[labels], axis=1)
sizes, spreads = nf.compute(
    labels.bincount(minlength=args.k), distances.groupby(labels, groups=args.k).mean()
)
for cluster, (size, spread) in enumerate(zip(sizes, spreads, strict=True)):
    print(f"cluster {cluster}: {size} items, at a mean distance of {spread:.4f}")
