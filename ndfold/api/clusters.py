"""Starting a cluster, or connecting to one."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ndfold.cluster import configs

if TYPE_CHECKING:
    from distributed import Client


def cluster(name_or_yaml: str | os.PathLike[str] = "laptop", **overrides: Any) -> Client:
    """Start a Dask cluster, on which computations then run.

    A local cluster listens on 127.0.0.1 only, and needs no ``if __name__ == "__main__"`` guard.

    Parameters
    ----------
    name_or_yaml : str or path
        A named config (``laptop``, ``workstation``, ``gpu``, ``ssh``, ``ssh-gpu``, ``slurm`` or
        ``kubernetes``), the path of a YAML file of the same form, or the address of a running
        scheduler: ``tcp://host:port``, ``tls://host:port`` or ``host:port``.
    **overrides
        Replace the config's keys. An address takes only `security` and `start_timeout`.

    Returns
    -------
    distributed.Client
        The active client. Closing it, or leaving Python, stops a cluster that it started.

    Raises
    ------
    ClusterError
        If the config is wrong, a package that it needs is missing, or the cluster does not start.

    Examples
    --------
    >>> with nf.cluster("laptop", n_workers=2, memory_limit="400MiB"):
    ...     nf.arange(5).sum().compute()
    np.int64(10)
    """
    config = configs.load(name_or_yaml, overrides)
    from ndfold.cluster.starting import start  # only now, as distributed is slow to import

    return start(config)
