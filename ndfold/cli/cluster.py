"""Start a Dask cluster, and keep it running until Ctrl-C."""

from __future__ import annotations

import time
from argparse import ArgumentTypeError, Namespace
from typing import Any

import yaml

import ndfold as nf
from ndfold.cli.arguments import Parser
from ndfold.cli.terminal import table
from ndfold.cluster import configs, values


def _override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    key = name.replace("-", "_")
    try:
        return key, values.from_argument(key, value)
    except yaml.YAMLError:
        raise ArgumentTypeError(f"the value of {name} cannot be read as YAML: {value!r}") from None


_EPILOG = """\
The command prints the scheduler's address. Give that to other commands as
--cluster, or to nf.cluster in Python.

examples:
  ndfold cluster laptop n_workers=4 memory_limit=2GiB
  ndfold cluster ssh 'hosts=[node1,node2]'
  ndfold cluster slurm walltime=12:00:00 n_workers=8
"""


def configure(parser: Parser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument(
        "config", metavar="CONFIG", help=f"a YAML file, or one of these names: {', '.join(configs.names())}"
    )
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        type=_override,
        help="a setting that replaces the config's own",
    )


def run(args: Namespace) -> None:
    with nf.cluster(args.config, **dict(args.overrides)) as client:
        info = client.scheduler_info(n_workers=-1)
        rows = [
            ["scheduler", client.scheduler.address],
            ["dashboard", client.dashboard_link.removesuffix("/status") + "/ndfold"],
            ["workers", str(len(info["workers"]))],
        ]
        print(table(rows, left=2))
        print("Give other commands the scheduler's address as --cluster. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(3600)  # on Windows, Ctrl-C ends a sleep, but not a wait for a lock or an event
