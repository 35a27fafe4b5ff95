"""The multi-host configs, with this machine as every host."""

import asyncio
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import asyncssh
import psutil
import pytest
from clusters.processes import PATIENCE, alive, family, listening, python, until
from distributed import Client
from distributed.utils import LoopRunner, sync

import ndfold as nf


async def run_command(session):
    server, port = session.get_extra_info("sockname")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"SSH_CONNECTION": f"127.0.0.1 0 {server} {port}"}
    child = await asyncio.create_subprocess_shell(session.command, env=environment, **pipes)

    async def feed():
        with suppress(OSError, asyncssh.Error):
            while data := await session.stdin.read(2**16):
                child.stdin.write(data)
        child.stdin.close()

    async def relay(source, sink):
        while data := await source.read(2**16):
            with suppress(OSError):
                sink.write(data)

    feeding = asyncio.create_task(feed())
    await asyncio.gather(relay(child.stdout, session.stdout), relay(child.stderr, session.stderr))
    session.exit(await child.wait())
    await feeding


class Forwarding(asyncssh.SSHServer):
    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return dest_host == "127.0.0.1"


@pytest.fixture
def login(tmp_path, monkeypatch):
    """The keys with which a config reaches an SSH server on loopback."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    host_key, user_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    user_key.write_private_key(tmp_path / "key")

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Forwarding,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(user_key.export_public_key().decode()),
            process_factory=run_command,
            encoding=None,
        )

    runner = LoopRunner()
    runner.start()
    server = sync(runner.loop, listen)
    port = server.get_port()
    (tmp_path / "known").write_bytes(f"[127.0.0.1]:{port} ".encode() + host_key.export_public_key())
    keys = {"client_keys": [str(tmp_path / "key")], "known_hosts": str(tmp_path / "known")}
    yield {"hosts": ["127.0.0.1"], "port": port, **keys}
    runner.loop.add_callback(server.close)
    runner.stop()


def test_ssh(login):
    before, ports = family(), listening()
    with nf.cluster(
        "ssh", **login, workers_per_host=1, memory_limit="1GiB", start_timeout=PATIENCE
    ) as client:
        assert nf.arange(5).sum().compute() == 10
        [(address, worker)] = client.scheduler_info()["workers"].items()
        assert address.startswith("tls://127.0.0.1:")
        assert worker["memory_limit"] == 2**30
        assert {address.ip for address in listening() - ports} == {"127.0.0.1"}
        with urllib.request.urlopen(client.dashboard_link.replace("/status", "/ndfold")) as page:
            assert b"ndfold" in page.read()
        with pytest.raises((OSError, TypeError), match=r"ssl|SSL|TLS"):
            Client(client.scheduler.address, timeout=5, set_as_default=False)
        started = family() - before
        assert not any("PRIVATE KEY" in " ".join(process.cmdline()) for process in started)
    until(lambda: not any(map(alive, started)))


def test_a_host_without_ndfold_is_named(login):
    with pytest.raises(nf.ClusterError, match=r"(?s)127\.0\.0\.1: .*No module named 'ndfold'"):
        nf.cluster("ssh", **login, remote_python=f"{sys.executable} -I -S")


def test_a_host_with_an_unknown_key_is_refused(login, tmp_path):
    (tmp_path / "known").write_text("")
    with pytest.raises(nf.ClusterError, match=r"127\.0\.0\.1: Host key is not trusted"):
        nf.cluster("ssh", **login)


def test_slurm_without_sbatch_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nf.ClusterError, match="sbatch is not on PATH"):
        nf.cluster("slurm", host="127.0.0.1")


def test_the_slurm_job_script_runs(tmp_path, monkeypatch):
    commands = {
        "sbatch": f'cp "$1" {tmp_path}/job; bash {tmp_path}/job >/dev/null 2>&1 & echo $!',
        "scancel": ":",  # workers leave when their scheduler does
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    small = {"n_workers": 1, "processes": 1, "interface": "lo", "dashboard_address": 0}
    with nf.cluster("slurm", **small, queue="short", start_timeout=PATIENCE) as client:
        assert nf.arange(5).sum().compute() == 10
        [(address, threads)] = client.nthreads().items()
        assert (address[:6], threads) == ("tls://", 3)
        assert client.dashboard_link.startswith("http://127.0.0.1:")
        [worker] = map(psutil.Process, client.run(os.getpid).values())
        assert {address.ip for address in listening([worker])} == {"127.0.0.1"}
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob(".dask-jobqueue*")} == {0o600}
    directives = {line.removeprefix("#SBATCH ") for line in (tmp_path / "job").read_text().splitlines()}
    assert {"-p short", "--cpus-per-task=8", "--mem=16G", "-t 01:00:00"} <= directives
    until(lambda: not alive(worker))


@contextmanager
def foreign_worker(client, setup):
    run = f"import sys, types; {setup}; from distributed.cli.dask_worker import main; main()"
    local = "--host", "127.0.0.1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    with python("-c", run, client.scheduler.address, *local, stderr=subprocess.DEVNULL):
        client.wait_for_workers(1, PATIENCE)
        yield next(iter(client.nthreads()))


@pytest.mark.parametrize(
    ("module", "problem"),
    [("None", "cannot import ndfold"), ("types.SimpleNamespace(__version__='0.0.1')", "has ndfold 0.0.1")],
)
def test_a_worker_that_cannot_run_this_release_is_named(module, problem):
    with (
        nf.cluster(n_workers=0) as client,
        foreign_worker(client, f"sys.modules['ndfold'] = {module}") as address,
    ):
        with pytest.raises(nf.ClusterError, match=f"the worker {address} {problem}"):
            nf.arange(5).sum().compute()
        with pytest.raises(nf.ClusterError, match=f"the worker {address} {problem}"):
            nf.cluster(client.scheduler.address)
