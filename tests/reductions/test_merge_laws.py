"""Each declaration's fold, merge and finish, joined in trees that the planner would never pick."""

from functools import reduce

import numpy as np
import pytest
from reductions.comparing import calls, defined_for, random_values
from reductions.oracles import ENTROPIES, PAIRS, expected

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS
from ndfold.array import expression
from ndfold.backends.memory_space import HOST
from ndfold.backends.numpy import evaluate
from ndfold.ir.ops import Op
from ndfold.reductions.declaration import traced

LENGTH = 6


def run(program, given, span=range(1)):
    def step(instruction, args):
        if instruction.op is Op.CONST:
            return np.array([instruction.value])
        if instruction.op is Op.POSITION:
            return np.arange(span.start, span.stop)
        if instruction.op is Op.FOLD:
            instruction = instruction._replace(attr=instruction.attr._replace(axes={0}))
        shape = (1,) if instruction.op is Op.FOLD else np.broadcast_shapes(*(a.shape for a in args))
        out = np.empty(shape, instruction.dtype)
        evaluate.step([instruction], args, [out], (span,), HOST)
        return out

    with np.errstate(all="ignore"):
        return program.call(given, step)


def results(result):
    """The result from each way of joining tiles."""
    root = expression(result)
    programs = traced(root)
    *inputs, mask = nf.compute(*map(nf.Array, root.args), scheduler="sync")

    def fold(start, stop, counted=True):
        given = [x[start:stop] for x in (*inputs, mask & counted)]
        return run(programs.fold, given, range(start, stop))

    def merge(a, b):
        return run(programs.merge, [*a, *b])

    whole, nothing = fold(0, LENGTH), fold(0, LENGTH, counted=False)
    a, b, c = fold(0, 1), fold(1, 4), fold(4, LENGTH)
    states = {
        "whole": whole,
        "(ab)c": merge(merge(a, b), c),
        "a(bc)": merge(a, merge(b, c)),
        "(ca)b": merge(merge(c, a), b),
        "identity on the left": merge(merge(nothing, nothing), whole),
        "identity on the right": merge(whole, nothing),
        "one by one": reduce(merge, [fold(i, i + 1) for i in range(LENGTH)]),
    }
    for cut in range(1, LENGTH):
        front, back = fold(0, cut), fold(cut, LENGTH)
        states |= {f"cut at {cut}": merge(front, back), f"swapped at {cut}": merge(back, front)}
    return {way: run(programs.finish, state)[0] for way, state in states.items()}


@pytest.mark.parametrize("kind", ["float32", "float64", "complex128", "int64", "far apart", "infinite"])
def test_every_tree_gives_the_definition(kind):
    rng, mask = np.random.default_rng(3), np.arange(LENGTH) != 2
    x, y = {
        "int64": np.array([[7, -3, 9, 7, -3, 2], [2**55, -(2**55) - 1, 0, 4, -3, 5]]),
        "far apart": np.array([[1e-250, 1e300, 7, 0, 3e300, 1], [1e200, 1e-290, 1, 1e-10, 2, 3]]),
        "infinite": np.array([[-np.inf, -np.inf, np.nan, 2, 2, -np.inf], [1, 2, 3, 4, 5, 6]]),
    }.get(kind, (None, None))
    if x is None:
        x, y = random_values(rng, (2, LENGTH), np.dtype(kind))
    normalized = [(name, {"normalize": True}) for name in sorted(ENTROPIES) if x.dtype.kind != "c"]
    for name, parameters in [*calls(defined_for(x.dtype)), *normalized, ("bias", {"mean": 2})]:
        inputs = (x, y) if name in PAIRS else (abs(x),) if name in ENTROPIES else (x,)
        arguments = {"where": mask, "keepdims": True, **parameters}
        answer = expected(name, *inputs, **arguments)
        with nf.options(backend="numpy"):
            for way, actual in results(REDUCTIONS[name](*inputs, **arguments)).items():
                assert answer.fault(actual) is None, (name, parameters, way)
