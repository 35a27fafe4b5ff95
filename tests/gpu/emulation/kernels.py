"""NVRTC, modules and launches, by g++."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from gpu.emulation.streams import current

HERE = Path(__file__).parent
FOLDER_VARIABLE = "EMULATED_GPU_FOLDER"  # of compiled modules, which worker processes share
_ALWAYS = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-fcf-protection=none", f"-I{HERE}"]
_KERNELS = ["-ffp-contract=off", "-fno-strict-aliasing", "-fsanitize=alignment", "-fno-exceptions"]
_LEAN = ["-fno-asynchronous-unwind-tables", "-nostdlib", "-Wl,--no-as-needed", "-l:libm.so.6"]

LAUNCHES = SimpleNamespace(backward=False, count=0)


class NVRTCError(RuntimeError):
    pass


def _compiled(source, flags):
    path = Path(os.environ[FOLDER_VARIABLE], hashlib.sha256(source.encode()).hexdigest() + ".so")
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        command = [*_ALWAYS, "-xc++", "-", "-o", draft, *flags]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise NVRTCError(done.stderr)
        draft.rename(path)
    return path


@cache
def _launcher():
    launch = ctypes.CDLL(_compiled((HERE / "warps.cpp").read_text(), ["-O1", "-U_FORTIFY_SOURCE"])).launch
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 3, ctypes.c_char_p
    return launch


def _compile_program(program, options):
    if not {"--ftz=false", "--fmad=false"} <= set(options):
        raise NotImplementedError("only IEEE arithmetic is emulated")
    entries = [f"ENTRY({name})" for name in re.findall(r"struct (\w+)_words", program.source)]
    source = "\n".join(['#include "device.h"', program.source, *entries])
    program.image = bytes(_compiled(source, _KERNELS + _LEAN))


nvrtc = SimpleNamespace(
    NVRTCError=NVRTCError,
    createProgram=lambda source, name, headers, include_names: SimpleNamespace(source=source),
    compileProgram=_compile_program,
    getCUBIN=lambda program: program.image,
    getProgramLog=lambda program: "",
    destroyProgram=lambda program: None,
)


class Module:
    def load(self, image):
        self._library = ctypes.CDLL(image.rstrip(b"\0").decode())

    def get_function(self, name):
        entry = self._library[f"{name}_entry"]
        size = ctypes.c_int.in_dll(self._library, f"{name}_bytes").value

        def function(grid, block, args):
            (blocks,), (threads,), (argument,) = grid, block, args
            if not isinstance(argument, np.ndarray) or argument.size != 1:
                raise TypeError("Only numpy.ndarrays of size one can be passed by value.")
            if argument.nbytes != size or size > 4096 or threads % 32 or not 0 < threads <= 1024:
                raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
            words, backward = argument.tobytes(), LAUNCHES.backward

            def run():
                LAUNCHES.count += 1
                if fault := _launcher()(entry, words, blocks, threads, backward):
                    raise RuntimeError(fault.decode())

            current().enqueue(run)

        return function
