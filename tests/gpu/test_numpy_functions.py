"""NumPy's functions that have an op or a library call of their own, on the emulated GPU."""

import pytest
from ecosystem import test_number_parts as number_parts, test_numpy_extras as numpy_extras

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.filterwarnings("ignore:::(?!ndfold).*")]


def test_divisors(backend):
    number_parts.test_divisors(backend, "i1")


def test_long_filters(backend, monkeypatch):
    numpy_extras.test_long_filters("same", "f4", 700, 50, backend, monkeypatch)
