import shutil

import pytest
from gpu import emulation
from gpu.emulation.kernels import LAUNCHES

import ndfold as nf
from ndfold.backends.cuda.card import missing

HAS_GPU = missing() is None


@pytest.fixture(scope="session")
def compiled_modules(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("the emulated GPU needs g++")
    return tmp_path_factory.mktemp("emulated")


@pytest.fixture
def emulated(compiled_modules):
    """The stand-in for CuPy, with the emulated GPU behind it."""
    with emulation.installed(compiled_modules) as module:
        yield module


@pytest.fixture
def cupy(request):
    """CuPy itself where there is a GPU, and the stand-in elsewhere."""
    return pytest.importorskip("cupy") if HAS_GPU else request.getfixturevalue("emulated")


@pytest.fixture(params=["cuda", "cupy"])
def backend(request, cupy):
    with nf.options(backend=request.param, workspace_spill="fail"):
        yield request.param


@pytest.fixture(params=["forward", "backward"])
def thread_order(request, monkeypatch):
    monkeypatch.setattr(LAUNCHES, "backward", request.param == "backward")
