"""Reading a config's values as they were written.

YAML guesses a type from a value's spelling, so that 12:00:00 is the number 43200, 0123 is 83 and
no is false. Here the key decides instead, and a value is text unless its key takes something else.
"""

from __future__ import annotations

import re
from typing import Any, BinaryIO

import yaml

_NUMBER_OR_FLAG = {
    *("n_workers", "threads_per_worker", "workers_per_host", "cores", "processes", "port", "scheduler_port"),
    *("memory", "memory_limit", "device_memory_limit", "rmm_pool_size", "start_timeout", "silence_logs"),
    *("security", "require_encryption", "tls_min_version", "tls_max_version"),
}
_LIST_OR_MAPPING = {
    *("hosts", "client_keys", "known_hosts", "job_extra_directives", "job_script_prologue"),
    *("resources", "env", "CUDA_VISIBLE_DEVICES"),
}
_WHOLE = re.compile(r"[-+]?\d+(_\d+)*")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TAG = "tag:yaml.org,2002:"


class _TextLoader(yaml.SafeLoader):
    """Makes lists and mappings as usual, and leaves each single value in them as its text."""

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        _TAG + guess: yaml.SafeLoader.construct_scalar
        for guess in ("null", "bool", "int", "float", "timestamp", "value")
    }


def from_file(file: BinaryIO) -> dict[str, Any] | None:
    """The keys and values in a YAML file, or None if it holds something else."""
    root = yaml.compose(file, _TextLoader)
    return _options(root) if isinstance(root, yaml.MappingNode) else None


def from_argument(key: str, text: str) -> Any:
    """The value of KEY=VALUE on a command line, where text needs no quotes whatever is in it."""
    if key in _NUMBER_OR_FLAG or (key in _LIST_OR_MAPPING and text.lstrip().startswith(("[", "{"))):
        return _value(key, yaml.compose(text, _TextLoader))
    return text


def _options(mapping: yaml.MappingNode) -> dict[str, Any]:
    _TextLoader("").flatten_mapping(mapping)  # which follows YAML's << key
    nodes = {str(_as_text(key)).replace("-", "_"): node for key, node in mapping.value}
    return {key: _value(key, node) for key, node in nodes.items()}


def _value(key: str, node: yaml.Node | None) -> Any:
    if node is None or node.tag == _TAG + "null":
        return None
    if key == "security" and isinstance(node, yaml.MappingNode):
        return _options(node)
    value = _as_text(node)
    return _number_or_flag(value) if key in _NUMBER_OR_FLAG and isinstance(value, str) else value


def _as_text(node: yaml.Node) -> Any:
    return _TextLoader("").construct_document(node)


def _number_or_flag(text: str) -> float | bool | str:
    """Numbers are in base ten. Other text stays, as it may be a size or a time with its unit."""
    if _WHOLE.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return yaml.SafeLoader.bool_values.get(text.lower(), text)
