"""`make test-gpu` and `make bench-gpu`, as far as they go without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.emulation.kernels import FOLDER_VARIABLE

ROOT = Path(__file__).parents[2]


def run(*command, **variables):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_with_no_gpu_it_says_why_it_fails(target):
    done = run("make", target, f"GPU_PYTHON={sys.executable}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode
    assert re.search(
        r"cuda backend.* cannot run: (there is no NVIDIA driver|CUDA finds no|CuPy)", done.stderr
    )


def test_the_benchmark_checks_its_answers_and_judges_every_target(compiled_modules):
    script = """
import sys
import gpu.emulation.everywhere
from benchmarks import gpu, measuring

measuring.RUNS, sys.modules["torch"] = 1, None
sys.exit(gpu.main())
"""
    done = run(sys.executable, "-c", script, "--scale", "2e-5", **{FOLDER_VARIABLE: str(compiled_modules)})
    verdicts = re.findall(r"^(met|MISSED) .*\(target: ", done.stdout, re.MULTILINE)
    assert len(verdicts) == 6, done.stderr
    assert done.returncode == ("MISSED" in verdicts)
    assert re.search(r"ndfold +CuPy +dask.array", done.stdout)
