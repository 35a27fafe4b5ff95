import dask
import numpy as np
import pytest
from dask.task_spec import DataNode, Task, TaskRef

from ndfold.runtime.shortening import COPIED_BYTES, shortened


@pytest.mark.parametrize(("nbytes", "is_carried"), [(100, True), (COPIED_BYTES, False)])
def test_small_data_ties_no_task_to_a_worker(nbytes, is_carried):
    keys = ["a", "b", "c"]
    tasks = {key: Task(key, len, TaskRef("data")) for key in keys}
    short, wanted = shortened({"data": DataNode("data", np.ones(nbytes, "u1")), **tasks}, keys)
    assert all(bool(short[key].dependencies) != is_carried for key in keys)
    assert list(dask.get(short, wanted)) == [nbytes] * 3
