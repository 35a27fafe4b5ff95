"""What runs at the far end of SSH. It reads one line of JSON, and serves until its input closes."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from typing import Any

from dask.system import CPU_COUNT
from distributed import Nanny, Scheduler
from distributed.system import MEMORY_LIMIT

READY = "ndfold-ready "


def _servers(
    role: str, scheduler: str, count: int | None, keywords: dict[str, Any], name: str = ""
) -> list[Any]:
    if not keywords["interface"]:  # listen only on the address by which the client came in
        keywords["host"] = os.environ["SSH_CONNECTION"].split()[2]
    if role == "scheduler":
        return [Scheduler(dashboard=True, **keywords)]
    if role == "gpus":
        from dask_cuda import CUDAWorker

        return [CUDAWorker(scheduler, name=name, dashboard=False, **keywords)]
    count = count or max(CPU_COUNT // keywords["nthreads"], 1)
    keywords = {"memory_limit": MEMORY_LIMIT // count, **keywords}
    return [Nanny(scheduler, name=f"{name}-{n}", **keywords) for n in range(count)]


async def _serve(request: dict[str, Any]) -> None:
    servers = _servers(**request)
    await asyncio.gather(*servers)
    first = servers[0]
    where = [first.address, first.http_server.port] if request["role"] == "scheduler" else None
    print(f"\n{READY}{json.dumps(where)}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await asyncio.gather(*(server.close() for server in servers))


if __name__ == "__main__":
    asyncio.run(_serve(json.loads(sys.stdin.readline())))
