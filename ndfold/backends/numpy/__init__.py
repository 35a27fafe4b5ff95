"""The backend that needs no compiler. Its evaluator also serves the ops that a compiler lacks."""

from ndfold.backends.protocol import Backend


class NumPyBackend(Backend):
    name = "numpy"
    priority = 0
    block_elements = 2**16  # every op makes a tile, and a few of them should share the L2 cache
