"""Clusters on machines that SSH reaches.

Dask's SSHCluster puts its options on the remote command line, where other users would see the TLS
key, and leaves its processes running if the client is killed. `ndfold.cluster.remote`
takes them on standard input, and stops when that closes.
"""

from __future__ import annotations

import asyncio
import json
import shlex
import sys
from collections import deque
from contextlib import suppress
from typing import Any

import asyncssh
from distributed.deploy.spec import ProcessInterface, SpecCluster

from ndfold.cluster import remote
from ndfold.cluster.configs import LOOPBACK, Config
from ndfold.cluster.options import PRIVATE_PORT, capped, credentials
from ndfold.errors import ClusterError

_LOGIN = ("username", "port", "client_keys", "known_hosts")
_WORKER = ("memory_limit", "local_directory", "device_memory_limit", "rmm_pool_size")
_TLS_FILES = (
    *("tls_ca_file", "tls_client_cert", "tls_client_key"),
    *("tls_scheduler_cert", "tls_scheduler_key", "tls_worker_cert", "tls_worker_key"),
)
_LAST_LINES = 5  # of a failed process's output, for the error
_CLOSE_SECONDS = 10


class RemoteProcess(ProcessInterface):
    def __init__(self, scheduler: str | None = None, *, host: str, config: Config, **request: Any) -> None:
        super().__init__()
        self._host, self._config, self._request = host, config, request | {"scheduler": scheduler}
        self._connection: Any = None
        self._process: Any = None

    async def start(self) -> None:
        try:
            await asyncio.wait_for(self._launch(), self._config.start_timeout)
        except (OSError, asyncssh.Error) as error:
            await self.close()
            raise ClusterError(f"{self._host}: {str(error) or 'no answer in start_timeout'}") from error
        await super().start()

    async def _launch(self) -> None:
        options = self._config.options
        self._connection = await asyncssh.connect(self._host, **_subset(options, _LOGIN))
        python = options.get("remote_python", shlex.quote(sys.executable))
        self._process = await self._connection.create_process(
            f"{python} -m {remote.__name__}", stderr=asyncssh.STDOUT, errors="replace"
        )
        with suppress(BrokenPipeError):  # it has failed already, and its output says why
            self._process.stdin.write(json.dumps(self._request) + "\n")
        output: deque[str] = deque(maxlen=_LAST_LINES)
        while not (line := await self._process.stdout.readline()).startswith(remote.READY):
            if not line:
                raise OSError("".join(output).strip() or f"{python} ended with no message")
            output.append(line)
        await self._process.redirect_stdout(asyncssh.DEVNULL)  # unread output would block it
        if self._request["scheduler"] is None:
            self.address, port = json.loads(line.removeprefix(remote.READY))
            tunnel = await self._connection.forward_local_port(LOOPBACK, 0, LOOPBACK, port)
            self.dashboard_port = tunnel.get_port()

    async def close(self) -> None:
        if self._process is not None:
            with suppress(OSError):
                self._process.stdin.write_eof()
                await asyncio.wait_for(self._process.wait_closed(), _CLOSE_SECONDS)
        if self._connection is not None:
            self._connection.close()
        await super().close()


class RemoteCluster(SpecCluster):
    scheduler: RemoteProcess

    @property
    def dashboard_link(self) -> str:
        return f"http://{LOOPBACK}:{self.scheduler.dashboard_port}/status"


def _subset(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}


def start(config: Config) -> RemoteCluster:
    """Start the scheduler on the first host, and workers on all of them."""
    options, hosts = config.options, config.options["hosts"]
    security = credentials(options.get("security", True))
    shared = {"dashboard_address": PRIVATE_PORT, "interface": options.get("interface")}
    if security is not None:
        shared["security"] = {"require_encryption": True, **{n: getattr(security, n) for n in _TLS_FILES}}
    scheduler = shared | {"port": options.get("scheduler_port", 0), "protocol": "tls" if security else "tcp"}
    worker = shared | _subset(options, _WORKER)
    worker["nthreads"] = capped(options.get("threads_per_worker", 1))

    def spec(host: str, role: str, keywords: dict[str, Any]) -> dict[str, Any]:
        request = {"role": role, "keywords": keywords, "count": options.get("workers_per_host")}
        return {"cls": RemoteProcess, "options": {"host": host, "config": config, **request}}

    role = "gpus" if config.kind == "ssh-gpu" else "processors"
    workers = {f"{host}-{n}": spec(host, role, worker) for n, host in enumerate(hosts)}
    return RemoteCluster(workers, spec(hosts[0], "scheduler", scheduler), security=security)
