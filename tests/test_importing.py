import subprocess
import sys

import pytest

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
