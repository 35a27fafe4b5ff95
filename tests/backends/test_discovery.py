import pytest

import ndfold as nf
from ndfold.backends.discovery import by_priority, choose, named
from ndfold.backends.llvm import jit
from ndfold.errors import BackendError
from ndfold.settings import Settings


@pytest.fixture(autouse=True)
def without_a_gpu(request, monkeypatch):
    if "backend" not in request.fixturenames:
        monkeypatch.setattr("ndfold.backends.cuda.missing", lambda: "there is no NVIDIA driver")


@pytest.fixture
def without_llvm(monkeypatch):
    def missing():
        raise ImportError("No module named 'llvmlite'")

    monkeypatch.setattr(jit, "compiler", missing)


def test_the_highest_priority_is_the_default():
    assert [(b.name, priority) for priority, b in by_priority({})] == [
        ("cuda", 100),
        ("llvm", 10),
        ("cupy", 5),
        ("numpy", 0),
    ]
    assert choose(Settings()).name == "llvm"
    with nf.options(backend_priority={"numpy": 11}):
        assert nf.ones(3).explain().backend == "numpy"


def test_a_named_backend_is_the_one_planned(backend):
    assert choose(Settings(backend)).name == backend
    assert backend in str(nf.ones(3).sum().explain())


def test_a_backend_that_cannot_run_is_passed_over(without_llvm):
    assert choose(Settings()).name == "numpy"
    assert nf.arange(5).sum().compute() == 10


def test_naming_one_that_cannot_run_gives_the_reason(without_llvm):
    with nf.options(backend="llvm"), pytest.raises(BackendError, match=r"llvm backend.*No module named"):
        nf.arange(5).sum().compute()


def test_when_none_can_run_every_reason_is_given(without_llvm, monkeypatch):
    monkeypatch.setattr(type(named("numpy")), "obstacle", lambda _: "it is switched off")
    with pytest.raises(BackendError, match=r"no NVIDIA driver.*No module named.*switched off"):
        choose(Settings())


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'fortran'.*llvm, cupy, numpy"):
        choose(Settings("fortran"))
