"""Clusters whose workers SLURM or Kubernetes starts."""

from __future__ import annotations

import shutil
import uuid
from typing import Any

import dask.config
from distributed.deploy.utils import nprocesses_nthreads

from ndfold.cluster.configs import LOOPBACK, Config
from ndfold.cluster.options import PRIVATE_PORT, capped, credentials, dashboard


def slurm(config: Config) -> Any:
    """The scheduler runs in this process, and each job is some workers."""
    from dask_jobqueue.slurm import SLURMCluster

    if shutil.which("sbatch") is None:
        raise FileNotFoundError("sbatch is not on PATH. Run this on a login node")
    options = {"n_workers": 1, "shared_temp_directory": "~", **config.options}
    # An argument replaces the whole of the user's setting in dask-jobqueue, so ours are added to theirs.
    scheduler = {
        key.replace("-", "_"): value
        for key, value in dask.config.get("jobqueue.slurm.scheduler-options").items()
    }
    scheduler["port"] = options.pop("scheduler_port", scheduler.get("port", 0))
    scheduler["dashboard_address"] = dashboard(options.pop("dashboard_address", 0))
    if "host" in options:
        scheduler["host"] = options.pop("host")
        scheduler.pop("interface", None)
    options["security"] = credentials(options.get("security", True))
    processes = options.setdefault("processes", nprocesses_nthreads(options["cores"])[0])
    threads = capped(max(options["cores"] // processes, 1))
    arguments = ["--nthreads", str(threads), "--no-dashboard", "--dashboard-address", PRIVATE_PORT]
    arguments += dask.config.get("jobqueue.slurm.worker-extra-args") or []
    return SLURMCluster(**options, scheduler_options=scheduler, worker_extra_args=arguments)


def kubernetes_spec(config: Config) -> dict[str, Any]:
    """A DaskCluster resource whose service has no address outside Kubernetes."""
    from dask_kubernetes.operator import make_cluster_spec

    options = config.options
    spec: dict[str, Any] = make_cluster_spec(
        name=options.get("name", f"ndfold-{uuid.uuid4().hex[:8]}"),
        image=options["image"],
        n_workers=options.get("n_workers", 1),
        resources=options.get("resources"),
        env={name: str(value) for name, value in options.get("env", {}).items()},
        scheduler_service_type="ClusterIP",
    )
    scheduler, worker = (spec["spec"][role]["spec"]["containers"][0] for role in ("scheduler", "worker"))
    # A port-forward reaches a pod's loopback, but a probe does not.
    scheduler["args"] = ["dask", "scheduler", "--host", "0.0.0.0", "--dashboard-address", f"{LOOPBACK}:8787"]
    for probe in (scheduler["readinessProbe"], scheduler["livenessProbe"]):
        del probe["httpGet"]
        probe["tcpSocket"] = {"port": "tcp-comm"}
    worker["args"] = [
        *("dask", "worker", "--name", "$(DASK_WORKER_NAME)", "--dashboard-address", f"{LOOPBACK}:8788"),
        *("--nthreads", str(capped(options.get("threads_per_worker", 1)))),
        *("--memory-limit", str(options.get("memory_limit", "auto"))),
    ]
    return spec


def kubernetes(config: Config) -> Any:
    """A new cluster. A name that is in use is an error."""
    from dask_kubernetes.operator import KubeCluster
    from dask_kubernetes.operator.kubecluster.kubecluster import CreateMode

    # None becomes true once the cluster is made. True would delete, at exit, one that was in the way.
    deletes = None if dask.config.get("kubernetes.shutdown-on-close") else False
    with dask.config.set({"kubernetes.shutdown-on-close": deletes}):
        try:
            return KubeCluster(
                custom_cluster_spec=kubernetes_spec(config),
                namespace=config.options.get("namespace"),
                resource_timeout=int(config.start_timeout),
                create_mode=CreateMode.CREATE_ONLY,
            )
        except ValueError as error:
            if "already exists" not in str(error):
                raise
            raise ValueError(
                f"a cluster named {config.options['name']!r} already exists. Choose another name, or "
                "give its scheduler's address in place of the config"
            ) from None
