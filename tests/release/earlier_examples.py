"""The documented examples of release 0.2.0 still give what they show. `make test-release` runs this."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from test_docs import elsewhere, run_examples  # noqa: F401

import ndfold as nf

PAGES = "array-api clusters command-line ecosystem files gpu guide numerics reductions settings sparse"
# Three examples show how work is planned, and today's plans are better.
REPLANNED = {
    "('the given graph', 'cumsum', 'sort')": "('the given graph',)",
    '"__shfl_down_sync"': '"__shfl_"',
    "sum over (2, 3) in blocks of (2, 3): 1 task, reads ...; densifies a sparse array, a block at a time": (
        "max over (3,) ..."
    ),
}
DOCSTRINGS = """
import json, ndfold as nf
print(json.dumps({name: x.__doc__ for name, x in vars(nf).items() if name[0] != "_" and callable(x)}))
"""


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES.split())])
def test_pages(earlier, page):
    text = (earlier / page).read_text(encoding="utf-8")
    for then, now in REPLANNED.items():
        text = text.replace(then, now)
    assert not run_examples("\n\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), page).failed


def test_docstrings(earlier, tmp_path, monkeypatch):
    docstrings = json.loads(subprocess.check_output([sys.executable, "-c", DOCSTRINGS], cwd=earlier))
    for name, text in docstrings.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert hasattr(nf, name) and not run_examples(text, name).failed, name


def test_scripts(earlier):
    """That release's own tests run its examples, and check what they print."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", earlier / "tests/test_examples.py"], check=True)


def test_commands(earlier):
    table = np.random.default_rng(0).normal(size=(20, 8)).astype("f4")
    for name in ("table", "result", "logits", "part1", "part2"):
        np.save(f"{name}.npy", table)
    np.save("labels.npy", np.arange(20) % 8)
    nf.save(table, "expected.zarr")
    for name, dtype in {"model": "f4", "quantised": "f2", "fp32": "f4", "bf16": ml_dtypes.bfloat16}.items():
        nf.save({"weight": table.astype(dtype)}, f"{name}.safetensors")
    text = "".join((earlier / page).read_text("utf-8") for page in ("README.md", "docs/command-line.md"))
    commands = re.findall(r"^(?:\$ )?(ndfold (?:describe|diff|reduce|convert) .*)", text, re.MULTILINE)
    assert len(commands) == 13
    for command in commands:
        words = shlex.split(command)
        for output in ("report.html", "bf16.safetensors") if words[1] != "diff" else ():
            if output in words:
                Path(output).unlink(missing_ok=True)
        subprocess.run([sys.executable, "-m", *words], check=True)
