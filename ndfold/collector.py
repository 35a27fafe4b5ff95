"""Holding back Python's garbage collector during work that makes many objects and little garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 50_000  # new objects between collections. The requests that are under way hold fewer


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off for imports, where it would take an eighth of the time.

    The next collections skip what the imports made, too.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what the user has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # into the oldest generation
        if was_enabled:
            gc.enable()


@contextmanager
def collector_slowed() -> Iterator[None]:
    """Makes the garbage collector run less often during requests, where it would take a quarter of the time.

    Their objects outlive a few ordinary collections, and so set off a search of all the process's objects.
    Of several callers at once, the first restores the threshold, which costs the others only time.
    """
    usual = gc.get_threshold()[0]
    if is_raised := 0 < usual < RARELY:
        gc.set_threshold(RARELY)
    try:
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == RARELY:
            gc.set_threshold(usual)
