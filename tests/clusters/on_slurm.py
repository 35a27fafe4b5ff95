"""The `slurm` config on a real SLURM of one node. `make test-slurm` runs this in namespaces of its own."""

import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from clusters import faults
from clusters.processes import PATIENCE, until

import ndfold as nf

# SLURM resolves no name on a host whose only address is 127.0.0.1.
NODE = "127.0.0.2"
CONFIG = """
ClusterName=test
SlurmctldHost={host}({node})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={node} CPUs=2 RealMemory=4096
PartitionName=short Nodes=ALL Default=YES State=UP
"""
SMALL = {"cores": 1, "processes": 1, "memory": "1GiB", "queue": "short", "interface": "lo"}


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def jobs():
    return output("squeue", "--noheader", "--format=%i")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Starts the daemons, and gives the folder that holds all their files."""
    assert not any(link.isup for link in psutil.net_if_stats().values()), "Run this with: make test-slurm"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", f"{NODE}/8", "dev", "lo"], check=True)
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, node=NODE, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # v2 would ask systemd for a scope
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{name}" for option, name in files.items()]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as running:

        def start(*command):
            running.callback(running.enter_context(psutil.Popen(command)).terminate)

        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("HOME", str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)  # for the faults
        patch.chdir(folder)
        start("munged", "--foreground", "--force", *munge)
        until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: output("sinfo", "--noheader", "--format=%T") == ["idle"])
        yield folder


def test_a_job_cancelled_midway_changes_no_bit(folder):
    values = np.random.default_rng(0).standard_normal((8192, 2048), np.float32)
    np.save("x.npy", values)
    x = nf.open("x.npy")
    centred = x - x.mean(axis=0)
    with nf.cluster("slurm", **SMALL, n_workers=2, dashboard_address=0, start_timeout=PATIENCE) as client:
        client.wait_for_workers(2, PATIENCE)
        assert all(address.startswith("tls://") for address in client.nthreads())
        assert sorted(client.run(os.getenv, "SLURM_JOB_ID").values()) == sorted(jobs())
        client.run(faults.arm, faults.cancel_job, folder / "struck")
        with nf.options(element_threshold=2**22):
            nf.save(centred, "y.npy")
        assert (folder / "struck").is_symlink()
        until(lambda: len(jobs()) == 1)
    until(lambda: not jobs())
    assert np.load("y.npy").tobytes() == centred.compute(scheduler="sync").tobytes()
    np.testing.assert_allclose(np.load("y.npy"), values - values.mean(axis=0, dtype="float64"), atol=1e-6)


def test_an_adaptive_cluster_submits_its_first_job_for_a_computation(folder):
    with nf.cluster("slurm", **SMALL, n_workers=0, dashboard_address=0) as client:
        client.cluster.adapt(minimum=0, maximum=1, wait_count=60)
        assert not jobs()
        assert nf.arange(5).sum().compute() == 10
        assert len(jobs()) == 1
    until(lambda: not jobs())
