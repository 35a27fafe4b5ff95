"""Values reach a cluster or a store as they were typed, from a command line or from a YAML file."""

import os
import subprocess
import sys
from argparse import ArgumentTypeError

import pytest

import ndfold as nf
from ndfold.cli.arguments import storage_option
from ndfold.cluster import configs, managed, starting

# YAML takes each of these for a number, a truth value or a date, or cannot make a value of it.
LOOKALIKES = [
    *("12:00:00", "1:30.5", "0123", "1234", "0", "0x1F", "0b11", "1e3", "1.0e+3", "1_000", "+5", "1.10"),
    *(".inf", "no", "on", "True", "2024-01-02", "2024-13-45", "="),
]
NEEDED = {"ssh": {"hosts": "[a]"}, "slurm": {"cores": "1", "memory": "1GiB"}, "kubernetes": {"image": "a"}}


@pytest.fixture
def config_of(ndfold, monkeypatch):
    """Runs a command, and gives the config of the cluster that it would start."""
    asked = []

    def start(config):
        asked.append(config)
        raise nf.ClusterError("not started")

    def run(*words):
        assert ndfold(" ".join(words)).err == "ndfold: not started\n"
        return asked.pop()

    monkeypatch.setattr(starting, "start", start)
    return run


@pytest.fixture(params=["arguments", "file"])
def written(request, config_of, tmp_path):
    """Gives the config that results from writing values, with no quotes, in one of the two places."""

    def write(kind, **texts):
        texts = NEEDED.get(kind, {}) | texts
        if request.param == "arguments":
            name = "laptop" if kind == "local" else kind
            return config_of("cluster", name, *(f"{key}={text}" for key, text in texts.items()))
        lines = [f"{key}: {text}" for key, text in {"kind": kind, **texts}.items()]
        (tmp_path / "mine.yaml").write_text("\n".join(lines))
        return config_of("info --cluster mine.yaml")

    return write


@pytest.mark.parametrize("text", LOOKALIKES)
def test_text_stays_as_typed(written, text):
    for kind, keys in {
        "slurm": ["walltime", "account", "queue", "log_directory"],
        "ssh": ["username", "known_hosts"],
        "kubernetes": ["image", "name", "namespace"],
    }.items():
        options = written(kind, **dict.fromkeys(keys, text)).options
        assert [options[key] for key in keys] == [text] * len(keys)


def test_text_in_lists_and_mappings_stays_as_typed(written):
    texts = [*LOOKALIKES, "null", "~"]
    assert written("ssh", hosts=f"[{','.join(texts)}]").options["hosts"] == texts
    pairs = ",".join(f'"V{n}":{text}' for n, text in enumerate(texts))
    config = written("kubernetes", image="1.10", env=f"{{{pairs}}}", resources='{"limits":{"cpu":010}}')
    [container] = managed.kubernetes_spec(config)["spec"]["worker"]["spec"]["containers"]
    assert [variable["value"] for variable in container["env"]] == texts
    assert (container["image"], container["resources"]) == ("1.10", {"limits": {"cpu": "010"}})


@pytest.mark.parametrize(
    ("kind", "key", "text", "value"),
    [
        ("local", "n_workers", "4", 4),
        ("local", "n_workers", "010", 10),
        ("local", "n_workers", "08", 8),
        ("local", "processes", "false", False),
        ("local", "processes", "no", False),
        ("local", "security", "true", True),
        ("local", "silence_logs", "30", 30),
        ("local", "memory_limit", "0.25", 0.25),
        ("local", "memory_limit", "1e9", 1e9),
        ("local", "memory_limit", "2GiB", "2GiB"),
        ("local", "dashboard_address", "127.0.0.1:30", "127.0.0.1:30"),
        ("slurm", "processes", "2", 2),
        ("ssh", "port", "022", 22),
        ("ssh", "hosts", "[a,b]", ["a", "b"]),
        ("ssh", "security", '{"tls_ca_file":0123}', {"tls_ca_file": "0123"}),
        ("ssh", "security", '{"require_encryption":no}', {"require_encryption": False}),
        ("ssh", "security", '{"tls_client_key":null}', {"tls_client_key": None}),
    ],
)
def test_other_keys_have_their_own_types(written, kind, key, text, value):
    found = written(kind, **{key: text}).options[key]
    assert (found, type(found)) == (value, type(value))


def test_an_empty_value_asks_for_the_default(written):
    assert not {"n_workers", "walltime"} & written("slurm", n_workers="", walltime="").options.keys()


@pytest.mark.parametrize("text", ["~", "null", "[a]", "{a", "*a", "!a", "%j", "@a", "#a", "'a'", "a:", "a=b"])
def test_an_argument_that_is_text_is_not_yaml(config_of, text):
    assert config_of(f"cluster slurm log-directory={text}").options["log_directory"] == text


def test_a_file_keeps_the_quotes_nulls_and_merges_of_yaml(tmp_path):
    text = "<<: {kind: slurm, cores: 02}\nmemory: 1GiB\nqueue: null\naccount: 'null'\nwalltime: '1:00' # one"
    (tmp_path / "mine.yaml").write_text(text)
    options = configs.load(tmp_path / "mine.yaml", {}).options
    assert options == {"cores": 2, "memory": "1GiB", "account": "null", "walltime": "1:00"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("laptop n_workers=1:30", "n_workers must be a whole number from 0, not '1:30'"),
        ("laptop n_workers=0x10", "n_workers must be a whole number"),
        ("laptop n_workers=yes", "n_workers must be a whole number"),
        ("laptop scheduler_port=1:30", "scheduler_port must be a whole number"),
        ("laptop start_timeout=1:30", "start_timeout must be a time"),
        ("slurm job_extra_directives=--exclusive", "job_extra_directives must be a list of text"),
        ("slurm job_script_prologue=[[a]]", "job_script_prologue must be a list of text"),
        ("ssh hosts=[a", "the value of hosts cannot be read as YAML"),
        ("laptop n_workers", "is not KEY=VALUE"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(ndfold, line, message):
    status, _, error = ndfold(f"cluster {line}")
    assert status and message in error and error.count("\n") == 1


def test_the_job_script_has_the_values_as_typed(tmp_path):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/job\necho 1\n')
    (tmp_path / "scancel").write_text("#!/bin/sh\n")
    for name in ("sbatch", "scancel"):
        (tmp_path / name).chmod(0o755)
    typed = [
        *("walltime=12:00:00", "account=0123", "queue=on", "cores=010", "n_workers=1", "processes=1"),
        *("job_extra_directives=[--time-min=1:30:00, --gres=gpu:1]", "job_script_prologue=[true, umask 022]"),
        *("host=127.0.0.1", "dashboard_address=0", "start_timeout=1"),
    ]
    ended = subprocess.run(
        [sys.executable, "-m", "ndfold", "cluster", "slurm", *typed],
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "0/1 workers arrived" in ended.stderr
    lines = {line.removeprefix("#SBATCH ") for line in (tmp_path / "job").read_text().splitlines()}
    assert lines >= {"-t 12:00:00", "-A 0123", "-p on", "--cpus-per-task=10"}
    assert lines >= {"--time-min=1:30:00", "--gres=gpu:1", "true", "umask 022"}


@pytest.mark.parametrize(
    "key",
    [
        *("key", "secret", "password", "sas_token", "username", "account_name", "region_name"),
        *("profile", "project", "revision", "tenant_id", "api_version", "host"),
    ],
)
def test_a_storage_option_that_is_text_stays_as_typed(key):
    for text in [*LOOKALIKES, "true", "null", '"a"', "[1]"]:
        assert storage_option(f"{key}={text}") == (key, text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("anon=True", True),
        ("look_for_keys=false", False),
        ("same_names=false", False),
        ("version_aware=true", True),
        ("port=21", 21),
        ("timeout=0.5", 0.5),
        ('client_kwargs={"region_name":"1"}', {"region_name": "1"}),
        ("cache_type=a=b", "a=b"),
    ],
)
def test_other_storage_options_are_json_or_text(text, value):
    _, found = storage_option(text)
    assert (found, type(found)) == (value, type(value))


def test_a_malformed_storage_option_is_not_repeated():
    with pytest.raises(ArgumentTypeError, match=r"^write it as KEY=VALUE$"):
        storage_option("hunter2")
