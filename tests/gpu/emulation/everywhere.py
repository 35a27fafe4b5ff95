"""Importing this gives a process the emulated GPU for good. It serves as a worker's preload.

As a plugin, it puts any test on the GPU backends, slowly:
``PYTHONPATH=tests pytest -p gpu.emulation.everywhere --gpu tests/reductions``.
"""

import atexit
import os
import tempfile
from contextlib import ExitStack

from gpu.emulation import installed
from gpu.emulation.kernels import FOLDER_VARIABLE

_stack = ExitStack()
atexit.register(_stack.close)
_folder = os.environ.get(FOLDER_VARIABLE) or _stack.enter_context(tempfile.TemporaryDirectory())
_stack.enter_context(installed(_folder))
