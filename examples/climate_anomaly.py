"""Monthly anomalies, from Zarr to Zarr: each value less the mean of its calendar month at its place."""

import argparse

import ndfold as nf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a Zarr array of shape (months, latitudes, longitudes), in whole years")
parser.add_argument("target", help="the Zarr store to make")
parser.add_argument("--name", help="which array, if the source holds several")
parser.add_argument("--baseline", type=int, default=30, metavar="YEARS", help="how many set the normal")
args = parser.parse_args()

x = nf.open(args.source, args.name)  # fill values are read as NaN
months, *grid = x.shape
if months % 12 or not 0 < args.baseline <= months // 12:
    parser.error(f"the source has {months} months, and needs {args.baseline} or more whole years")

years = x.reshape(months // 12, 12, *grid)
normal = years[: args.baseline].mean(axis=0, skipna=True)
# One pass finds the normal, and a second reads the source again. Only the normal is held between.
nf.save((years - normal).reshape(x.shape), args.target)

anomaly = nf.open(args.target)
last_year, (low, high) = nf.compute(
    anomaly[-12:].mean(skipna=True), anomaly.quantile([0.05, 0.95], skipna=True)
)
print(f"mean anomaly of the last year, unweighted: {last_year:+.4f}")
print(f"90% of all anomalies lie from {low:+.4f} to {high:+.4f}")
