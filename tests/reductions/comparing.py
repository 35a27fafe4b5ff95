"""Random inputs, and running many reductions at once against their oracles."""

import numpy as np
import pytest
from reductions.oracles import CONDITIONAL, ENTROPIES, PAIRS, REAL_ONLY, expected

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS


def random_values(rng, shape, dtype):
    """With ties and zeros. Integers are small in some draws, and span their dtype in others."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if dtype.kind in "iu":
        info, limit = np.iinfo(dtype), int(rng.choice([3, 2**64]))
        return rng.integers(max(info.min, -limit), min(info.max, limit), shape, dtype, endpoint=True)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    return np.where(rng.random(shape) < 0.1, np.round(values.real), values).astype(dtype)


def defined_for(dtype):
    return [name for name in REDUCTIONS if dtype.kind != "c" or name not in REAL_ONLY]


def calls(names, rng=None):
    """Each name with parameters for it. Given `rng`, the optional ones vary."""
    for name in names:
        parameters = {"condition": "abs_gt", "value": 1} if name in CONDITIONAL else {}
        if rng is not None and rng.random() < 0.5:
            parameters |= {"normalize": True} if name in ENTROPIES else {}
            parameters |= {"var": {"ddof": 1}, "std": {"ddof": 2}, "bias": {"mean": 0.3}}.get(name, {})
        yield name, parameters


def check(wanted, x, y=None, *, chunks=None, axis=None, **options):
    """Compare each of `wanted`, a name or a name with parameters, with its oracle."""
    lazy_x, lazy_y = nf.asarray(x, chunks=chunks), nf.asarray(x if y is None else y, chunks=chunks)
    labels, lazy, answers = [], [], []
    for call in wanted:
        name, parameters = (call, {}) if isinstance(call, str) else call
        count, arguments = 1 + (name in PAIRS), {"axis": axis, **options, **parameters}
        answer = expected(name, *(x, y)[:count], **arguments)
        result = REDUCTIONS[name](*(lazy_x, lazy_y)[:count], **arguments)
        if answer.error:
            with pytest.raises(answer.error):
                result.compute()
        else:
            assert (result.dtype, result.shape) == (answer.values.dtype, answer.values.shape), call
            labels.append(call)
            lazy.append(result)
            answers.append(answer)
    results = zip(labels, answers, nf.compute(*lazy), strict=True)
    faults = [f"{call}: {fault}" for call, answer, actual in results if (fault := answer.fault(actual))]
    assert not faults, "\n".join([f"{x.dtype}{x.shape}, chunks={chunks}, axis={axis}", *faults])
