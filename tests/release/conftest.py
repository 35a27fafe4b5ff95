import io
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EARLIER = "0082ad8"  # release 0.2.0


@pytest.fixture(scope="session")
def earlier(tmp_path_factory):
    """A folder with the code, manual and examples of release 0.2.0."""
    command = ["git", "archive", EARLIER, "ndfold", "docs", "examples", "README.md", "tests/test_examples.py"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    folder = tmp_path_factory.mktemp("earlier")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
