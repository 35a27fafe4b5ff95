"""What planning costs for a huge array and for a long expression, each in a fresh process."""

import numpy as np

import ndfold as nf
from benchmarks.data import COLUMNS
from benchmarks.measuring import Target, in_fresh_process, timed

HUGE_BYTES = 100 * 10**12
CHAIN_OPERATIONS = 5000
CHAIN_ELEMENTS = 100_000


def huge_graph_tasks(rows):
    x = nf.ones((rows, COLUMNS), "float32")
    return len((x - x.mean(axis=0)).norm2().__dask_graph__())


def chain(x, operations):
    """Every step has its own constant, so that none is shared."""
    for step in range(1, operations + 1):
        x = x + 1 / step if step % 2 else x * (1 - 1 / step)
    return x


def chain_sum(operations):
    return chain(nf.linspace(0, 1, CHAIN_ELEMENTS), operations).sum().compute()


def run(data):
    rows = data.scaled(HUGE_BYTES / (4 * COLUMNS))
    build_seconds, tasks = in_fresh_process(timed, huge_graph_tasks, rows)
    graph = f"the graph for {rows * 4 * COLUMNS / 1e12:.3g} TB"
    print(f"(x - x.mean(axis=0)).norm2() on nf.ones, {graph}: {build_seconds:.2f} s, {tasks:,} tasks")

    operations = data.scaled(CHAIN_OPERATIONS)
    chain_seconds, total = in_fresh_process(timed, chain_sum, operations)
    np.testing.assert_allclose(total, chain(np.linspace(0, 1, CHAIN_ELEMENTS), operations).sum(), rtol=1e-12)
    print(f"{operations:,} operations on {CHAIN_ELEMENTS:,} elements: {chain_seconds:.2f} s")
    return [
        Target(f"time to build {graph}", build_seconds, "under", 2, " s"),
        Target(f"tasks in {graph}", tasks, "under", 50_000),
        Target(f"time to build, compile and run {operations:,} operations", chain_seconds, "under", 5, " s"),
    ]
