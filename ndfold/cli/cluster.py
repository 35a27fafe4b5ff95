"""Start a cluster and keep it up, until Ctrl-C."""

from __future__ import annotations

import threading
from argparse import ArgumentTypeError, Namespace
from typing import Any

import yaml

import ndfold as nf
from ndfold.cli.arguments import Parser
from ndfold.cli.terminal import table


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    try:
        if equals:
            return key.replace("-", "_"), yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise ArgumentTypeError(f"{text!r} is not KEY=VALUE, with the value as in YAML")


def configure(parser: Parser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a name, such as laptop or slurm, or a YAML file")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", type=_override, help="such as n_workers=4"
    )
    parser.set_defaults(run=run)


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
        threading.Event().wait()
