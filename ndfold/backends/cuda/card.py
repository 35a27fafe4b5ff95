"""All that only a GPU can run: memory, streams, copies, and loading and launching kernels."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from ndfold.backends.cuda.kernel import BLOCK_THREADS, Kernel, kernel_name, module_source
from ndfold.backends.memory_space import MemorySpace
from ndfold.backends.workspace import BYTE, Workspace, aligned, shaped
from ndfold.errors import BackendError
from ndfold.ir.dtypes import DType

DRIVER = "libcuda.so.1"
DEVICE_SHARE = 0.8  # of what is free
LARGEST_PINNED = 2**27  # a longer download goes to ordinary memory
KEPT_KERNELS = 1024  # CuPy unloads a module once nothing refers to any of its functions


def _cupy() -> Any:
    return importlib.import_module("cupy")


@cache
def missing() -> str | None:
    """What is lacking for CuPy to run here. Most machines have no driver, which is quick to see."""
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        return "there is no NVIDIA driver"
    try:
        if count := _cupy().cuda.runtime.getDeviceCount():
            importlib.import_module("cupyx")  # tasks that raced to import it could see it half made
    except ImportError as error:
        return (
            f"CuPy cannot be imported ({str(error).strip()[:200]}); install ndfold[cuda12] or ndfold[cuda13]"
        )
    except RuntimeError as error:
        return f"CUDA finds no usable GPU ({error})"
    return None if count else "CUDA finds no GPU"


def cubin(source: str, architecture: str) -> bytes:
    """Compile for an architecture such as "sm_90". CuPy's own compiler would force subnormals to zero."""
    nvrtc = _cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "ndfold.cu", (), ())
    try:
        nvrtc.compileProgram(
            program, [f"--gpu-architecture={architecture}", "--std=c++17", "--ftz=false", "--fmad=false"]
        )
        # CuPy drops the image's last byte, a zero, as if it ended a string.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed: {nvrtc.getProgramLog(program) or error}") from None
    finally:
        nvrtc.destroyProgram(program)


class _PinnedBuffer:
    """A page-locked buffer that grows, and the event after which it may be reused."""

    def __init__(self) -> None:
        self.memory: Any = np.empty(0, np.uint8)
        self.free: Any = None

    def like(self, tile: Any) -> Any:
        if self.free is not None:
            self.free.synchronize()
        if len(self.memory) < tile.nbytes:
            self.memory = importlib.import_module("cupyx").empty_pinned(tile.nbytes, np.uint8)
        return shaped(self.memory, 0, tile.shape, tile.dtype)


class _ThreadStream(threading.local):
    """Each thread has a stream of its own, so one's copies overlap another's kernels.

    The streams wait for the default one, on which Dask uploads the pieces that it has moved or
    spilled. A task ends by waiting for its stream, so what it made may go to any thread.
    """

    def __init__(self) -> None:
        self.stream: Any = None
        self.uploads: list[list[_PinnedBuffer]] = []  # the pairs that no upload is using
        self.downloads = _PinnedBuffer()
        self.launched = set[Any]()  # the functions that may still be queued, and so must stay loaded


class Card(MemorySpace):
    """The first visible GPU, which in a dask-cuda worker is that worker's own."""

    on_device = True

    def __init__(self) -> None:
        self._thread = _ThreadStream()
        self._workspace = Workspace(lambda nbytes: self.empty((nbytes,), BYTE))
        self._functions = OrderedDict[Kernel, Any]()  # the last one asked for comes last
        self._compiling = threading.Lock()

    @property
    def xp(self) -> Any:
        return _cupy()

    @property
    def workspace(self) -> Workspace:
        return self._workspace

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        with _cupy().cuda.Device(0):
            return _cupy().empty(tuple(shape), dtype)

    @cached_property
    def name(self) -> str:
        return str(_cupy().cuda.runtime.getDeviceProperties(0)["name"].decode())

    def spare_memory(self) -> int:
        with _cupy().cuda.Device(0) as device:
            return int(DEVICE_SHARE * (device.mem_info[0] + _cupy().get_default_memory_pool().free_bytes()))

    def address(self, tile: Any) -> int:
        if (device := tile.data.device_id) > 0:  # a kernel's fault there would end the whole CUDA context
            raise BackendError(
                f"A CuPy array is on GPU {device}, and ndfold computes on GPU 0. Copy it there, "
                "or list its GPU first in CUDA_VISIBLE_DEVICES."
            )
        return int(tile.data.ptr)

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = self._thread
        with _cupy().cuda.Device(0):
            thread.stream = thread.stream or _cupy().cuda.Stream()
            with thread.stream:
                try:
                    yield
                finally:
                    thread.stream.synchronize()
                    thread.launched.clear()

    def upload(self, tile: Any, fill: Callable[[Any], Any]) -> Any:
        """Two pinned buffers alternate, so the next block is read while this one is copied and used.

        A virtual source's `fill` may upload tiles of its own, which then take another pair.
        """
        thread = self._thread
        pair = thread.uploads.pop()[::-1] if thread.uploads else [_PinnedBuffer(), _PinnedBuffer()]
        try:
            pinned = pair[0].like(tile)
            values = fill(pinned)
            if values is not pinned:
                pinned[...] = values
            tile.set(pinned, stream=thread.stream)
            pair[0].free = thread.stream.record()
        finally:
            thread.uploads.append(pair)
        return tile

    def download(self, tile: Any) -> Any:
        return tile.get(out=self._thread.downloads.like(tile) if tile.nbytes <= LARGEST_PINNED else None)

    def download_all(self, tiles: Sequence[Any]) -> list[Any]:
        *starts, nbytes = itertools.accumulate((aligned(tile.nbytes) for tile in tiles), initial=0)
        pinned = self._thread.downloads.like(np.empty(nbytes, BYTE))
        found = [
            tile.get(out=shaped(pinned, start, tile.shape, tile.dtype), blocking=False)
            for start, tile in zip(starts, tiles, strict=True)
        ]
        if found:
            self._thread.stream.synchronize()
        return [each.copy() for each in found]

    def functions(self, kernels: Sequence[Kernel]) -> list[Any]:
        """The loaded function of each kernel. The kernels that are new are compiled together."""
        with self._compiling:
            if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]:
                module = self._load(module_source(new), [kernel_name(kernel) for kernel in new])
                self._functions.update(zip(new, module, strict=True))
            functions = [self._functions[kernel] for kernel in kernels]
            for kernel in kernels:
                self._functions.move_to_end(kernel)
            while len(self._functions) > KEPT_KERNELS:
                self._functions.popitem(last=False)
            return functions

    def _load(self, source: str, names: Sequence[str]) -> list[Any]:
        module = _cupy().cuda.Module()
        module.load(cubin(source, f"sm_{_cupy().cuda.Device(0).compute_capability}"))
        functions, driver = [module.get_function(name) for name in names], _cupy().cuda.driver
        for function in functions:  # a kernel that does not ask gets 48 KiB at most
            driver.funcSetAttribute(
                function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_memory
            )
        return functions

    @cached_property
    def shared_memory(self) -> int:
        """The most bytes that one block of threads may have. No kernel declares any but `SHARED`."""
        return int(_cupy().cuda.Device(0).attributes["MaxSharedMemoryPerBlockOptin"])

    def launch(
        self, function: Any, threads: int, words: Sequence[int], block: int = BLOCK_THREADS, shared: int = 0
    ) -> None:
        """Run at least so many `threads`, in blocks that each have so many bytes of `shared` memory."""
        # CuPy passes a NumPy array of one element by value.
        arguments = np.array(words, np.int64).view([("words", np.int64, (len(words),))])
        self._thread.launched.add(function)
        function((-(-threads // block),), (block,), (arguments,), shared_mem=shared)


CARD = Card()
