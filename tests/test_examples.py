import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *args, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / script, *args],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def printed_arrays(text):
    return [np.array(values.split(), float) for values in re.findall(r": +\[(.*)\]", text)]


def test_demo(tmp_path):
    out = run("demo.py", "--tokens", "16", folder=tmp_path)
    ours, numpys = printed_arrays(out)
    np.testing.assert_allclose(ours, numpys, rtol=1e-6)
    assert re.search(r"passes +1\n", out)
    assert "mean 0.0000 and std 1.0000" in out
    assert not list(tmp_path.iterdir())


def test_buffer_ops(tmp_path):
    assert [values.tolist() for values in printed_arrays(run("buffer_ops.py", folder=tmp_path))] == [
        [0, 10, 0, 42, 0, 74, 0, 106, 0],
        [0, 90, 0, 58, 0, 26, 0, -6, 0],
        [0, 0, 90, 0, 58, 0, 26, 0, -6],
        [0, 1, 2, 13, 24, 5, 6, 7],
    ]


def test_cluster(tmp_path):
    out = run("cluster.py", "--rows", "1000", folder=tmp_path)
    assert "dashboard: http://127.0.0.1:" in out
    assert "variance: 0.083" in out
