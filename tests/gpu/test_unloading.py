"""Modules are unloaded, but never while one of their kernels is queued."""

import gc
import weakref

import numpy as np

import ndfold as nf
from ndfold.backends.cuda import card


def test_only_the_last_kernels_stay_loaded(emulated, monkeypatch):
    monkeypatch.setattr(card, "KEPT_KERNELS", 0)
    launched, launch = weakref.WeakSet(), card.Card.launch

    def recorded(self, function, *args):
        launch(self, function, *args)
        assert function in self._thread.launched
        launched.add(function)

    monkeypatch.setattr(card.Card, "launch", recorded)
    assert (nf.asarray(np.arange(1000)) * 3).max().compute(backend="cuda") == 2997
    gc.collect()
    assert not launched
