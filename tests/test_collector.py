import gc
import subprocess
import sys

import pytest

from ndfold.collector import RARELY, collector_slowed

SCRIPT = """
import gc
{}
enabled, frozen = gc.isenabled(), gc.get_freeze_count()
try:
    import ndfold
except ImportError:
    pass
assert (gc.isenabled(), bool(gc.get_freeze_count())) == (enabled, bool(frozen))
"""


@pytest.mark.parametrize(
    "before", ["", "gc.disable(); gc.freeze()", "import sys; sys.modules['dask'] = None"]
)
def test_importing_leaves_the_collector_as_it_was(before):
    subprocess.run([sys.executable, "-c", SCRIPT.format(before)], check=True)


@pytest.fixture
def thresholds():
    usual = gc.get_threshold()
    yield usual
    gc.set_threshold(*usual)


def test_callers_that_overlap_leave_the_thresholds_as_they_were(thresholds):
    first, second = collector_slowed(), collector_slowed()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold() == (RARELY, *thresholds[1:])
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize("own", [0, 2 * RARELY])
def test_a_programs_own_threshold_is_kept(thresholds, own):
    with collector_slowed():
        gc.set_threshold(own)
    assert gc.get_threshold()[0] == own
    with collector_slowed():
        assert gc.get_threshold()[0] == own
