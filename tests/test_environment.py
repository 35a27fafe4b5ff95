import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import ndfold as nf
from ndfold import environment
from ndfold.monitoring import meter
from ndfold.settings import Settings, origins

VARIABLES = [action.variable for action in environment.actions()]


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    monkeypatch.setattr(environment._user_threads, "_before_nanny", "")
    for variable in (*VARIABLES, "PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(params=["here", "workers"])
def ask(request):
    """Calls a function in each process that runs tasks. The workers never see the variables."""
    if request.param == "here":
        return lambda function: [function()]
    client = request.getfixturevalue("client")
    return lambda function: list(client.run(function).values())


def spread():
    with nf.options(element_threshold=100):
        assert nf.arange(1000.0, chunks=50).var().compute() == pytest.approx(np.arange(1000.0).var())


def test_there_are_eight():
    assert len(VARIABLES) == 8


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_bad_value_names_the_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(ValueError, match=f"{variable} must be .*'perhaps'"):
        nf.ones(3).sum().compute()


@pytest.mark.parametrize(("text", "value"), [("1", True), (" TRUE ", True), ("off", False), ("", False)])
def test_booleans(monkeypatch, text, value):
    monkeypatch.setenv("NDFOLD_VERBOSE", text)
    assert Settings.current().verbose is value


def test_options_win_and_each_setting_knows_its_origin(monkeypatch):
    monkeypatch.setenv("NDFOLD_VERBOSE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
    with nf.options(verbose=False):
        assert not Settings.current().verbose
        found = origins()
    assert found["verbose"] == (False, "Dask config ndfold.verbose")
    assert (found["threads"], found["debug"]) == ((3, "OMP_NUM_THREADS"), (False, "default"))


def test_workspace_variables_that_disagree_are_both_named(monkeypatch):
    monkeypatch.setenv("NDFOLD_WORKSPACES_DEBUG", "SPILL_EVERYTHING")
    monkeypatch.setenv("NDFOLD_WORKSPACES_SPILL", "true")
    assert Settings.current().workspace_mode == "spill"
    monkeypatch.setenv("NDFOLD_WORKSPACES_BYPASS", "true")
    with pytest.raises(ValueError, match="NDFOLD_WORKSPACES_BYPASS and NDFOLD_WORKSPACES_DEBUG"):
        Settings.current()


@pytest.mark.parametrize(("variable", "said"), [("NDFOLD_VERBOSE", "kernels"), ("NDFOLD_DEBUG", "loop(")])
def test_tasks_report_where_they_run(monkeypatch, ask, variable, said):
    def listen():
        import io
        import sys

        sys.stderr, sys.unheard = io.StringIO(), sys.stderr

    def heard():
        import sys

        text, sys.stderr = sys.stderr.getvalue(), sys.unheard
        return text

    monkeypatch.setenv(variable, "true")
    ask(listen)
    try:
        spread()
    finally:
        text = "".join(ask(heard))
    assert "ndfold: var [" in text and said in text


def test_fallback_generates_no_code(monkeypatch, ask):
    def kernels():
        from ndfold.backends.llvm import jit

        return jit.compiler()._compiled.cache_info().misses

    before = ask(kernels)
    monkeypatch.setenv("NDFOLD_FALLBACK", "true")
    assert (nf.arange(5, dtype="i2") * 7 - 3).astype("u2").argmax().compute() == 0
    assert ask(kernels) == before
    with nf.options(backend="llvm"), pytest.raises(nf.BackendError, match="NDFOLD_FALLBACK"):
        spread()


@pytest.mark.parametrize(("name", "spills"), [("SPILL", True), ("BYPASS", False)])
def test_workspace_modes(monkeypatch, ask, name, spills):
    spread()
    before = ask(meter.snapshot)
    monkeypatch.setenv(f"NDFOLD_WORKSPACES_{name}", "true")
    spread()
    after = ask(meter.snapshot)

    def change(key):
        return sum(s[key] for s in after) - sum(s[key] for s in before)

    assert (change("workspace_spills") > 0) == spills
    assert change("workspace_bytes") < 0


@pytest.mark.parametrize("variable", ["NDFOLD_WORKSPACES_DEBUG", "NDFOLD_DEBUG"])
def test_poison_changes_no_result_and_leaves_nothing_in_the_arena(monkeypatch, ask, variable):
    def poisoned():
        from ndfold.monitoring import meter

        return meter.snapshot()["workspace_poisoned_bytes"]

    before = sum(ask(poisoned))
    monkeypatch.setenv(variable, "true")
    spread()
    assert sum(ask(poisoned)) > before


def test_prevent_unpack(monkeypatch):
    monkeypatch.setenv("NDFOLD_PREVENT_UNPACK", "1")
    x = nf.ones(1)
    for unpack in (np.asarray, bool, int, float, complex, lambda x: 1 in x, lambda x: np.array([x])):
        with pytest.raises(nf.ImplicitComputeError, match="NDFOLD_PREVENT_UNPACK"):
            unpack(x)
    assert x.sum().compute() == nf.describe(x)["mean"] == x.persist().compute()[0] == 1


OVERLAP = {"now": 0, "most": 0}
COUNTING = threading.Lock()


@contextmanager
def overlapping(pause):
    with COUNTING:
        OVERLAP["now"] += 1
        OVERLAP["most"] = max(OVERLAP.values())
    time.sleep(pause)
    yield
    with COUNTING:
        OVERLAP["now"] -= 1


@pytest.mark.parametrize("on_cluster", [False, True])
def test_omp_num_threads_limits_the_tasks_of_a_process(monkeypatch, on_cluster):
    from distributed import Client

    counter = environment.Action("COUNT_TASKS", "pause", float, overlapping)
    table = (*environment.actions(), counter)
    monkeypatch.setattr(environment, "actions", lambda: table)
    monkeypatch.setenv("COUNT_TASKS", "0.005")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    OVERLAP["most"] = 0
    if on_cluster:
        loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with Client(processes=False, n_workers=1, threads_per_worker=4, **loopback):
            spread()
    else:
        spread()
    assert OVERLAP["most"] == 1


NANNY = """
import os, sys
{early}
from distributed import LocalCluster
if __name__ == "__main__":
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        from ndfold.settings import Settings
        print(os.environ["OMP_NUM_THREADS"], Settings.current().threads)
"""


@pytest.mark.parametrize(("early", "given"), [("import ndfold", None), ("", None), ("", "1")])
def test_the_one_that_a_nanny_writes_is_not_the_users(tmp_path, early, given):
    (tmp_path / "script.py").write_text(NANNY.format(early=early))
    variables = os.environ | ({"OMP_NUM_THREADS": given} if given else {})
    ran = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=variables, capture_output=True, text=True
    )
    assert ran.stdout.split() == ["1", str(given)], ran.stderr


def test_a_package_adds_an_action_through_an_entry_point(tmp_path):
    (tmp_path / "tracing.py").write_text(
        "from contextlib import nullcontext\n"
        "from ndfold.environment import Action\n"
        "def around(tag): print('task', tag); return nullcontext()\n"
        "action = Action('TRACE_TAG', 'trace_tag', str.upper, around)\n"
    )
    (tmp_path / "tracing-1.dist-info").mkdir()
    (tmp_path / "tracing-1.dist-info" / "METADATA").write_text("Name: tracing\nVersion: 1\n")
    (tmp_path / "tracing-1.dist-info" / "entry_points.txt").write_text(
        "[ndfold.environment]\ntag = tracing:action\n"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "TRACE_TAG": "blue"}
    script = "import ndfold as nf; nf.ones(3).sum().compute()"
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True) == "task BLUE\n"
