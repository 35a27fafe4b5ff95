"""Finding a config, and checking it against the table of cluster kinds."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
import yaml
from dask.utils import parse_timedelta

from ndfold.cluster import values
from ndfold.errors import ClusterError

NAMED = Path(__file__).with_name("named")
LOOPBACK = "127.0.0.1"

_ADDRESS = re.compile(r"(tcp|tls)://.+|([\w.-]+|\[[\da-fA-F:]+\]):\d+")


class ClusterKind(NamedTuple):
    """What a config may say. The keys are listed because Dask runs others, such as `preload`, as code."""

    keys: str
    needs: Mapping[str, str]  # optional modules, and what to install for each
    required: tuple[str, ...] = ()


_WORKER = "threads_per_worker memory_limit local_directory security"
_LOCAL = f"{_WORKER} n_workers host scheduler_port dashboard_address silence_logs"
_SSH = f"{_WORKER} hosts username port client_keys known_hosts remote_python interface scheduler_port"
_DEVICE = "device_memory_limit rmm_pool_size"
_SLURM = (
    "n_workers cores processes memory queue account walltime job_extra_directives job_script_prologue python "
    "interface host scheduler_port dashboard_address local_directory log_directory shared_temp_directory "
    "security"
)
_KUBERNETES = "image name namespace n_workers threads_per_worker memory_limit resources env"

KINDS = {
    "local": ClusterKind(f"{_LOCAL} processes", {}),
    "gpu": ClusterKind(f"{_LOCAL} {_DEVICE} CUDA_VISIBLE_DEVICES", {"dask_cuda": "ndfold[cuda12]"}),
    "ssh": ClusterKind(f"{_SSH} workers_per_host", {"asyncssh": "ndfold[ssh]"}, ("hosts",)),
    "ssh-gpu": ClusterKind(f"{_SSH} {_DEVICE}", {"asyncssh": "ndfold[ssh]"}, ("hosts",)),
    "slurm": ClusterKind(_SLURM, {"dask_jobqueue": "ndfold[slurm]"}, ("cores", "memory")),
    "kubernetes": ClusterKind(_KUBERNETES, {"dask_kubernetes": "ndfold[kubernetes]"}, ("image",)),
}
_BY_ADDRESS = ClusterKind("security", {})
_MINIMUMS = {
    "n_workers": 0,
    "threads_per_worker": 1,
    "workers_per_host": 1,
    "cores": 1,
    "port": 1,
    "scheduler_port": 0,
}
_LISTS = ("hosts", "job_extra_directives", "job_script_prologue")


class Config(NamedTuple):
    label: str
    kind: str | None  # None for a running scheduler, whose address is the label
    options: dict[str, Any]
    start_timeout: float


def names() -> list[str]:
    return sorted(path.stem for path in NAMED.glob("*.yaml"))


def load(source: str | os.PathLike[str], overrides: dict[str, Any]) -> Config:
    label = os.fspath(source)
    if isinstance(source, str) and _ADDRESS.fullmatch(source):
        name, kind, given = None, _BY_ADDRESS, dict(overrides)
    else:
        is_named = source in names()
        written = _read(NAMED / f"{label}.yaml" if is_named else Path(label).expanduser())
        if (written | overrides).get("kind") == "slurm":
            theirs = _jobqueue_settings()  # which come before ndfold's own config, and after the user's
            written |= {key: theirs[key] for key in theirs if is_named or key not in _filled(written)}
        given = written | overrides
        name = str(given.pop("kind", "local"))
        if name not in KINDS:
            raise ClusterError(f"{label}: there is no cluster kind {name!r}. {_choices(name, KINDS)}")
        kind = KINDS[name]
    _check(label, kind, given)
    # Leaving a key empty asks for its default, which is the safe one.
    options = _filled(given)
    timeout = options.pop("start_timeout", "2 minutes" if name else "30 s")
    try:
        return Config(label, name, options, float(parse_timedelta(timeout)))
    except (KeyError, TypeError, ValueError):
        raise ClusterError(
            f"{label}: start_timeout must be a time such as '90 s', not {timeout!r}."
        ) from None


def _filled(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value not in (None, "")}


def _jobqueue_settings() -> dict[str, Any]:
    """The keys that the user or their site has set for dask-jobqueue, leaving out its own defaults."""
    defaults, in_files = dask.config.merge(*dask.config.defaults), dask.config.collect()
    found = {}
    for key in _SLURM.split():
        section = "jobqueue.slurm.scheduler-options" if key == "dashboard_address" else "jobqueue.slurm"
        path = f"{section}.{key}"
        value = dask.config.get(path, None)
        if value != dask.config.get(path, None, defaults) or value == dask.config.get(path, None, in_files):
            found[key] = value
    return _filled(found)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            found = values.from_file(file)
    except FileNotFoundError:
        raise ClusterError(
            f"{str(path)!r} is not a YAML file, a scheduler's address or a named config. "
            + _choices(str(path), names())
        ) from None
    except (OSError, yaml.YAMLError) as error:
        raise ClusterError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if found is None:
        raise ClusterError(f"{path} must hold keys and values, such as 'n_workers: 2'.")
    return found


def _check(label: str, kind: ClusterKind, given: Mapping[str, Any]) -> None:
    keys = [*kind.keys.split(), "start_timeout"]
    for key, value in given.items():
        if key not in keys:
            raise ClusterError(f"{label}: there is no key {key!r}. {_choices(key, keys)}")
        if value in (None, ""):
            continue
        if key in _MINIMUMS and not (type(value) is int and value >= _MINIMUMS[key]):
            raise ClusterError(f"{label}: {key} must be a whole number from {_MINIMUMS[key]}, not {value!r}.")
        # dask-jobqueue would make each character of one string a line of the job's script.
        if key in _LISTS and not (isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)):
            raise ClusterError(f"{label}: {key} must be a list of text, such as ['a', 'b'], not {value!r}.")
    for key in kind.required:
        if not given.get(key):
            raise ClusterError(f"{label} needs {key}. Pass {key}=..., or set it in a copy of the config.")
    for module, package in kind.needs.items():
        if find_spec(module) is None:
            raise ClusterError(
                f"{label} needs {module}, which is not installed. Run: pip install '{package}'"
            )


def _choices(wrong: str, right: Collection[str]) -> str:
    close = difflib.get_close_matches(wrong, list(right), 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(sorted(right))}."
