import dask
import pytest

import ndfold as nf
from ndfold.settings import Settings


def test_options_nest_and_are_restored():
    with nf.options(backend="numpy", memory_limit="256MiB"):
        with nf.options(tad_threshold=2):
            assert Settings.current() == Settings("numpy", 2**28, None, 2)
        assert dask.config.get("ndfold.memory_limit") == 2**28
    assert Settings.current() == Settings()


def test_dask_config_is_read_with_either_spelling():
    with dask.config.set({"ndfold.memory-limit": "1 GB", "ndfold.element_threshold": 1e6}):
        assert Settings.current() == Settings(memory_limit=10**9, element_threshold=10**6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_limit", "lots"),
        ("memory_limit", "MiB"),
        ("memory_limit", "5 parsecs"),
        ("memory_limit", 0),
        ("element_threshold", -1),
        ("element_threshold", float("nan")),
        ("tad_threshold", "8"),
        ("tad_threshold", True),
        ("backend", 3),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        nf.options(**{name: value})
