import re
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
from distributed import Client, get_task_stream


def test_info_gives_the_backends_and_where_each_setting_came_from(ndfold, monkeypatch):
    monkeypatch.setenv("NDFOLD_VERBOSE", "true")
    status, out, _ = ndfold("info --memory-limit 1GiB")
    assert status == 0
    for line in (r"llvm +10 +runs on CPU", "verbose +True +NDFOLD_VERBOSE", "tad_threshold +8 +default"):
        assert re.search(line, out), line
    assert re.search(f"memory_limit +{2**30} +the command line", out)


def test_a_bad_variable_is_one_line(ndfold, monkeypatch):
    monkeypatch.setenv("NDFOLD_DEBUG", "2")
    assert ndfold("info") == (1, "", "ndfold: NDFOLD_DEBUG must be true or false, not '2'.\n")


def test_a_command_runs_on_the_scheduler_named(ndfold, cluster, x):
    with Client(cluster, set_as_default=False) as watcher, get_task_stream(watcher) as stream:
        assert (
            ndfold(f"reduce max x.npy --axis 0 -o out.npy --cluster {cluster.scheduler_address}").status == 0
        )
    assert stream.data
    np.testing.assert_array_equal(np.load("out.npy"), x.max(axis=0))


@pytest.mark.parametrize("line", ["cluster nowhere", "describe x.npy --cluster nowhere"])
def test_an_unknown_config_is_one_line(ndfold, line):
    status, _, err = ndfold(line)
    assert status == 1 and "nowhere" in err and err.count("\n") == 1


def test_a_cluster_stays_up_until_it_is_stopped(ndfold):
    command = [sys.executable, "-m", "ndfold", "cluster", "laptop", "n_workers=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = dict(process.stdout.readline().split() for _ in range(3))
            children = psutil.Process(process.pid).children(recursive=True)
            assert ndfold(f"reduce sum y.npy --cluster {said['scheduler']}").out == "10.0\n"
            with urllib.request.urlopen(said["dashboard"] + "/data.json") as page:
                assert b"y.npy" in page.read()
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    _, left = psutil.wait_procs(children, timeout=30)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_a_limit_beyond_a_workers_own_is_one_line_of_warning(cluster):
    line = f"-m ndfold reduce sum y.npy --memory-limit 2GiB --cluster {cluster.scheduler_address}"
    ended = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "10.0\n")
    assert re.fullmatch(r"ndfold: warning: --memory-limit is 2\.00 GiB.*only 1\.00 GiB.*\n", ended.stderr)
