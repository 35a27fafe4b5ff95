import faulthandler
import gc
import os
import signal
import sys
from functools import cache
from importlib.util import find_spec

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import ndfold as nf
from ndfold.backends.discovery import backends
from ndfold.backends.llvm import jit

EMULATION = "gpu.emulation.everywhere"
GRACE = 30  # seconds that a test has to act on its alarm

# LLVM's pages load when it first compiles, so a cache would make a process's memory depend on earlier tests.
os.environ["NDFOLD_KERNEL_CACHE"] = "off"

jit.KEPT_KERNELS = 2**14  # tests that are far apart share kernels, and compiling is much of their time

# The tests of the kernels' own arithmetic. The rest use `QuickCompiler`, unless pytest is given --tuned.
OF_KERNELS = (
    "tests/backends/",
    "tests/api/test_elementwise.py",
    "tests/api/test_float8.py",
    "tests/forms/test_every_reduction.py::test_the_whole_registry",
    "tests/reductions/test_nearest.py",
    "tests/reductions/test_oracles.py",
    "tests/runtime/test_raw_reads.py",
    "tests/test_",
)


class QuickCompiler(jit.Compiler):
    """Compiles the same kernels at LLVM's lowest level, which takes a quarter of the time."""

    def _compile(self, kernel):
        return self._loader.load(jit.source_of(kernel, "kernel", self.processor), jit.QUICK, "kernel")


quick_compiler = cache(QuickCompiler)


class MissingPackages:
    """Skips each module and test that fails for want of a package. A GPU machine may be unable to get it."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        return self._judged(report, report.call, collector) if report.failed else report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        return self._judged(report, call, item) if report.failed and call.excinfo else report

    def _judged(self, report, call, node):
        error = call.excinfo.value
        while error is not None:
            if reason := self._lack(error):
                report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"Skipped: {reason}")
                break
            error = error.__cause__
        return report

    def _lack(self, error):
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            return None if find_spec(package) else f"{package} is not installed"
        if isinstance(error, nf.BackendError) and str(error).startswith("The llvm backend cannot run"):
            return str(error)  # the test asked for that backend by name
        return None


class TimeLimit:
    """Fails a test that overruns. No alarm interrupts a wait for a kernel, so that ends the process."""

    def __init__(self, seconds):
        self.seconds, self._stderr = seconds, os.dup(sys.__stderr__.fileno())

    def _overrun(self, *_):
        pytest.fail(f"it ran past the time limit of {self.seconds:g} s")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        before = signal.signal(signal.SIGALRM, self._overrun)
        signal.setitimer(signal.ITIMER_REAL, self.seconds)
        faulthandler.dump_traceback_later(self.seconds + GRACE, file=self._stderr, exit=True)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only what uses a GPU, and fail without one")
    parser.addoption("--tuned", action="store_true", help="compile every test's kernels as users get them")
    parser.addoption("--time-limit", type=float, default=120, help="seconds for each test, with --gpu")


def pytest_configure(config):
    # Without the package, the folder tests/sparse is imported in its place, and dask.array fails on it.
    if (found := find_spec("sparse")) and found.origin is None:
        sys.modules["sparse"] = None
    if not config.getoption("gpu"):
        return
    if obstacle := backends()["cuda"].obstacle():
        raise pytest.UsageError(f"--gpu needs the cuda backend, which cannot run: {obstacle}.")
    config.pluginmanager.register(MissingPackages())
    config.pluginmanager.register(TimeLimit(config.getoption("time_limit")))


def pytest_collection_modifyitems(config, items):
    def uses_gpu(item):
        name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        on_device = name in backends() and backends()[name].memory_space.on_device
        return (on_device or "cupy" in item.fixturenames) and "emulated" not in item.fixturenames

    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not uses_gpu(item)])
        items[:] = filter(uses_gpu, items)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests last for the session, so no collection need look at them again


@pytest.fixture(autouse=True)
def quick_kernels(request):
    with pytest.MonkeyPatch.context() as patch:  # a test may undo its own patches
        if not (request.config.getoption("tuned") or request.node.nodeid.startswith(OF_KERNELS)):
            patch.setattr(jit, "compiler", quick_compiler)
        yield


@pytest.fixture(params=[name for name, each in backends().items() if each.obstacle() is None])
def backend(request):
    for value in request.node.callspec.params.values():
        if isinstance(value, np.dtype) and not backends()[request.param].holds(value):
            pytest.skip(f"the {request.param} backend has no arrays of {value}")
    with nf.options(backend=request.param):
        yield request.param


@pytest.fixture
def no_compute():
    """Fails the test if anything runs."""

    def refuse(*args, **kwargs):
        pytest.fail("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, on loopback only."""
    # It lasts for the session, and Dask's profiler and clocks would take an eighth of a core all that time.
    idle = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "1s",
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.admin.system-monitor.interval": "5s",
    }
    with dask.config.set(idle, temporary_directory=None):  # and not that of the test which starts it
        started = LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit="1GiB",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            preload=[EMULATION] if EMULATION in sys.modules else None,
        )
    with started:
        yield started


@pytest.fixture
def client(cluster):
    """Makes the cluster the active scheduler for one test."""
    with Client(cluster) as connected:
        yield connected
