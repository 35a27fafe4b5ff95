"""A scheduler and two workers on three hosts, which are network namespaces joined by a bridge."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from clusters.processes import PATIENCE, python
from distributed import Security

HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]  # these exist only inside the namespaces

CLIENT = """
import ndfold as nf
from clusters import faults

with nf.cluster("cluster.yaml") as client, nf.options(element_threshold=2**22):
    client.wait_for_workers(2)
    kept, lost = sorted(client.nthreads())
    client.run(faults.arm, faults.unplug, "struck", workers=[lost])
    x = nf.random((2**14, 2**12), seed=0)
    spread = (x - x.mean(axis=0)).norm2(axis=0)
    assert spread.compute().tobytes() == spread.compute(scheduler="sync").tobytes()
    print(*client.nthreads())
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def namespaces():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    hub, *spokes = names = [f"ndfold-{uuid.uuid4().hex[:8]}" for _ in HOSTS]
    with ExitStack() as cleanup:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("may not make network namespaces")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {hub} link add uplink type bridge")
        for n, spoke in enumerate(spokes):
            ip(f"-n {hub} link add port{n} type veth peer name uplink netns {spoke}")
            ip(f"-n {hub} link set port{n} master uplink up")
        for name, host in zip(names, HOSTS, strict=True):
            ip(f"-n {name} address add {host}/24 dev uplink")
            ip(f"-n {name} link set uplink up")
            ip(f"-n {name} link set lo up")
        yield [("ip", "netns", "exec", name) for name in names]


def test_a_link_cut_midway_changes_no_bit(namespaces, tmp_path, monkeypatch):
    made = Security.temporary()
    (tmp_path / "both.pem").write_text(made.tls_worker_key + made.tls_worker_cert)
    security = dict.fromkeys(("tls_ca_file", "tls_client_cert", "tls_scheduler_cert"), "both.pem")
    config = {"n_workers": 0, "host": HOSTS[0], "scheduler_port": 8786, "security": security}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    # The least that Dask takes. The kernel keeps it, so a busy process is not mistaken for a lost one.
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "11s")
    worker = (
        f"-m distributed.cli.dask_worker tls://{HOSTS[0]}:8786 --tls-ca-file both.pem --tls-cert both.pem "
        "--nthreads 1 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0 --host"
    )
    with ExitStack() as running:
        client = running.enter_context(python("-c", CLIENT, prefix=namespaces[0]))
        for prefix, host in zip(namespaces[1:], HOSTS[1:], strict=True):
            running.enter_context(python(*worker.split(), host, prefix=prefix, stderr=subprocess.DEVNULL))
        out, errors = client.communicate(timeout=PATIENCE)
    assert client.returncode == 0, errors
    assert (tmp_path / "struck").is_symlink()
    assert [address.rpartition(":")[0] for address in out.split()] == [f"tls://{HOSTS[1]}"]
