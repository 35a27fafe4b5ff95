"""Cases from ND4J's own tests. NDFOLD_SAMPLES names the folder that holds nd4j/vectors.json."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from reductions.oracles import expected

import ndfold as nf

SAMPLES = os.environ.get("NDFOLD_SAMPLES")
CASES = json.loads((Path(SAMPLES) / "nd4j" / "vectors.json").read_text()) if SAMPLES else []

# Any other op has its own name in lower case.
NAMES = {
    "AMax": "absmax",
    "AMin": "absmin",
    "AMean": "absmean",
    "ShannonEntropy": "shannon_entropy",
    "LogEntropy": "log_entropy",
    "MatchCondition": "match_condition",
    "FirstIndex": "first_index",
    "LastIndex": "last_index",
    "IMax": "argmax",
    "IMin": "argmin",
    "IAMax": "argabsmax",
    "Variance": "var",
    "StandardDeviation": "std",
    "Dot": "vecdot",
    "EuclideanDistance": "euclidean_distance",
    "CosineSimilarity": "cosine_similarity",
    "JaccardDistance": "jaccard_distance",
    "HammingDistance": "hamming_distance",
}
COMPOSED = {
    "SquaredNorm": lambda x, **options: x.vecdot(x, **options),
    "Div": lambda x, y, axis: x / y,
    "RDiv": lambda x, y, axis: y / x,
    "Sub": lambda x, y, axis: x - y,
    "RSub": lambda x, y, axis: y - x,
    "BroadcastAMax": lambda x, y, axis: nf.where(abs(x) >= abs(y), x, y),
    "BroadcastAMin": lambda x, y, axis: nf.where(abs(x) <= abs(y), x, y),
}


def array_of(given):
    if isinstance(given, dict):
        return np.linspace(*given["linspace"]).reshape(given["shape"], order=given["order"].upper())
    return np.array(given, float)


@pytest.mark.skipif(not SAMPLES, reason="NDFOLD_SAMPLES is not set")
@pytest.mark.parametrize("case", CASES or [{"op": "none"}], ids=lambda case: case["op"])
def test_case(backend, case):
    op, data, arguments = case["op"], array_of(case["input"]), dict(case["params"])
    arguments["axis"] = case["axis"] and tuple(case["axis"])
    if "y" in arguments:
        arguments["y"] = array_of(arguments["y"])
    if "mode" in arguments:
        arguments["condition"] = arguments.pop("mode")
    name = NAMES.get(op, op.lower())
    function = COMPOSED.get(op) or getattr(nf, name)
    if "disagrees" not in case or op in COMPOSED:
        actual, wanted = function(nf.asarray(data), **arguments).compute(), array_of(case["expected"])
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=case["tol"])
    elif op in ("Min", "Max"):
        with pytest.raises(ValueError, match="empty axis"):
            function(data, **arguments)
    else:
        assert expected(name, data, **arguments).fault(function(data, **arguments).compute()) is None
