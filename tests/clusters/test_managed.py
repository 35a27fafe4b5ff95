"""What the `slurm` and `kubernetes` configs hand to dask-jobqueue and to the operator."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import dask.config
import pytest
import yaml
from clusters.processes import PATIENCE, python

from ndfold.cluster import configs, managed

SITE = {
    "cores": 6,
    "memory": "3GiB",
    "processes": 3,
    "queue": "site",
    "walltime": "00:30:00",  # as it is by default
    "job-script-prologue": ["module load python"],
    "worker-extra-args": ["--lifetime", "25m"],
    "scheduler-options": {"host": "127.0.0.1", "dashboard_address": ":0", "idle_timeout": "77s"},
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A login node whose user has a config file for dask-jobqueue."""
    (tmp_path / "sbatch").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = SITE | {"shared-temp-directory": str(tmp_path / "shared")}
    (tmp_path / "shared").mkdir()
    (tmp_path / "jobqueue.yaml").write_text(yaml.safe_dump({"jobqueue": {"slurm": settings}}))
    pytest.importorskip("dask_jobqueue")
    dask.config.paths.append(str(tmp_path / "jobqueue.yaml"))
    with dask.config.set({f"jobqueue.slurm.{key}": value for key, value in settings.items()}):
        yield
    dask.config.paths.pop()


def test_the_users_jobqueue_settings_are_kept(site, tmp_path):
    with managed.slurm(configs.load("slurm", {"n_workers": 0, "memory": "6GiB"})) as cluster:
        script = cluster.job_script()
        assert cluster.scheduler.idle_timeout == 77
        assert cluster.scheduler.address.startswith("tls://127.0.0.1:")
        assert cluster.scheduler.http_server.port != 8787
    lines = {line.removeprefix("#SBATCH ") for line in script.splitlines()}
    assert lines >= {"-p site", "--cpus-per-task=6", "--mem=6G", "-t 00:30:00", "module load python"}
    for part in ("--nworkers 3", "--lifetime 25m", "--no-dashboard", f"--tls-key {tmp_path}/shared/"):
        assert part in script


def test_a_users_file_comes_before_their_jobqueue_settings(site, tmp_path):
    (tmp_path / "mine.yaml").write_text("kind: slurm\ncores: 2\nmemory:")
    options = configs.load(tmp_path / "mine.yaml", {}).options
    assert (options["cores"], options["memory"]) == (2, "3GiB")


def test_jobqueues_own_defaults_replace_nothing():
    pytest.importorskip("dask_jobqueue")
    assert configs.load("slurm", {}).options["walltime"] == "01:00:00"


TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


def faults(value, schema, path):
    """Where a value breaks a schema. Kubernetes drops unknown fields in silence, so those count too."""
    if value is None:  # which Kubernetes takes as absent
        return
    if not isinstance(value, TYPES.get(schema.get("type"), object)):
        yield f"{path} is no {schema['type']}"
    elif isinstance(value, list):
        for each in value:
            yield from faults(each, schema["items"], f"{path}[]")
    elif isinstance(value, dict):
        yield from (f"{path} lacks {key}" for key in schema.get("required", []) if key not in value)
        for key, each in value.items():
            if inner := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from faults(each, inner, f"{path}.{key}")
            elif not schema.get("x-kubernetes-preserve-unknown-fields"):
                yield f"{path}.{key} is unknown"


def test_the_kubernetes_spec_fits_the_operators_schema():
    chart = files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator"
    definition = yaml.load((chart / "crds/daskcluster.yaml").read_text(), yaml.CSafeLoader)["spec"]
    [version] = definition["versions"]
    schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    made = managed.kubernetes_spec(configs.load("kubernetes", {"image": "mine:1", "env": {"A": 1}}))
    assert made["apiVersion"] == f"{definition['group']}/{version['name']}"
    assert made["kind"] == definition["names"]["kind"]
    assert not list(faults(made["spec"], schema, "spec"))
    made["spec"]["worker"] |= {"replicas": "4", "replica": 4}
    assert len(list(faults(made["spec"], schema, "spec"))) == 2


def test_a_kubernetes_name_in_use_is_neither_joined_nor_deleted(tmp_path, monkeypatch):
    methods = set()

    class Api(BaseHTTPRequestHandler):
        def answer(self):
            methods.add(self.command)
            taken = {"metadata": {"name": "taken", "namespace": "team"}, "status": {"phase": "Running"}}
            listed = [taken] if "daskclusters" in self.path else []
            empty = {"groups": [], "versions": [], "resources": []}
            body = json.dumps(taken | empty | {"items": listed, "gitVersion": "v1.33.0"})
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST = do_PATCH = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        config = {
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "mock", "user": {"token": "dummy"}}],
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start = "import ndfold as nf; nf.cluster('kubernetes', image='a', name='taken', namespace='team')"
        with python("-c", start) as script:
            _, errors = script.communicate(timeout=PATIENCE)
        server.shutdown()
    assert "ClusterError: Cannot start kubernetes: a cluster named 'taken' already exists" in errors
    assert methods == {"GET"}
