"""The same code on worker processes: with an active Client, ndfold runs there."""

import argparse
from pathlib import Path

import yaml
from distributed import Client, LocalCluster

import ndfold as nf

CONFIG = Path(__file__).resolve().parents[1] / "cluster_configs" / "laptop.yaml"

# Workers import this script, so only the main process may start the cluster.
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=250_000, help="rows of data, 16 KiB each")
    rows = parser.parse_args().rows

    with LocalCluster(**yaml.safe_load(CONFIG.read_text())) as cluster, Client(cluster) as client:
        print("dashboard:", client.dashboard_link)
        x = nf.random((rows, 4096), seed=0, dtype="float32")
        variance = ((x - x.mean(axis=0)) ** 2).mean()
        print(variance.explain())
        print(f"variance: {variance.compute():.4f}, where a uniform distribution has {1 / 12:.4f}")
