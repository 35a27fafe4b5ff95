"""The same code on worker processes: while a cluster is up, ndfold runs there."""

import argparse

import ndfold as nf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--cluster", default="laptop", help="a named config, a YAML file or a scheduler's address"
)
parser.add_argument("--rows", type=int, default=250_000, help="rows of data, 16 KiB each")
args = parser.parse_args()

with nf.cluster(args.cluster) as client:
    print("dashboard:", client.dashboard_link)
    x = nf.random((args.rows, 4096), seed=0, dtype="float32")
    variance = ((x - x.mean(axis=0)) ** 2).mean()
    print(variance.explain())
    print(f"variance: {variance.compute():.4f}, where a uniform distribution has {1 / 12:.4f}")
