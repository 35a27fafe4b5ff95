import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest

import ndfold as nf
from ndfold.execution.computation import Computation


class Foreign:
    """Offers its values through DLPack alone, as a tensor of another library does."""

    def __init__(self, values, code=None, device=(1, 0)):
        self._values, self._code, self._device = values, code, device

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, **options):
        capsule = self._values.__dlpack__(**options)
        if self._code is not None:
            pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(Managed), ctypes.py_object, ctypes.c_char_p)
            pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[
                0
            ].code = self._code
        return capsule


class Managed(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class Older(Foreign):
    def __dlpack__(self, stream=None):
        return self._values.__dlpack__()


@pytest.mark.parametrize("wrap", [nf.from_dlpack, nf.asarray])
@pytest.mark.parametrize("kind", [Foreign, Older])
def test_memory_is_shared(wrap, kind):
    values = np.arange(24.0).reshape(4, 6)
    x = wrap(kind(values.T[::2]))
    values += 1
    np.testing.assert_array_equal(x.compute(), values.T[::2])


def test_a_copy_is_made_if_asked_for_and_the_memory_outlives_its_owner():
    values = np.arange(1000)
    shared, copied = nf.from_dlpack(Foreign(values)), nf.from_dlpack(Foreign(values), copy=True)
    values[:] = 1
    del values
    gc.collect()
    assert nf.compute(shared.sum(), copied.sum()) == (1000, 499500)


@pytest.mark.parametrize(("dtype", "code"), [(ml_dtypes.bfloat16, 4), (ml_dtypes.float8_e4m3fn, 10)])
def test_floats_that_numpy_lacks(dtype, code):
    values = np.array([1.5, -2, 3], dtype)
    x = nf.from_dlpack(Foreign(values.view(f"u{values.itemsize}"), code))
    values[0] = 8
    assert (x.dtype, x.sum().compute()) == (dtype, 9)


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(TypeError, match="no __dlpack__"):
        nf.from_dlpack([1, 2])
    with pytest.raises(BufferError, match="cannot be shared"):
        nf.from_dlpack(Foreign(np.array(["text"])))
    with pytest.raises(BufferError, match="GPU 1"):
        nf.from_dlpack(Foreign(np.ones(2), device=(2, 1)))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("name", NARROW)
def test_floats_that_numpy_lacks_are_exported(name):
    values = np.array([[1.5, -2], [3, 0.25]], getattr(ml_dtypes, name))
    back = nf.from_dlpack(Foreign(nf.asarray(values).T))
    np.testing.assert_array_equal(back.compute(), values.T, strict=True)


@pytest.mark.parametrize("name", NARROW)
def test_pytorch_takes_a_result_with_no_copy(name, monkeypatch):
    torch = pytest.importorskip("torch")
    results, run = [], Computation.run
    monkeypatch.setattr(Computation, "run", lambda self: results.extend(run(self)) or results)
    tensor = torch.from_dlpack((nf.arange(4.0) / 2).astype(getattr(ml_dtypes, name)))
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [0, 0.5, 1, 1.5])
    assert tensor.data_ptr() == results[0].ctypes.data
