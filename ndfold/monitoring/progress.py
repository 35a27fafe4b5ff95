"""A progress bar for long work in a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY = 1.0  # seconds; shorter work shows no bar
INTERVAL = 0.2
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextmanager
def progress_bar(title: str, fraction: Callable[[], float], wanted: bool) -> Iterator[None]:
    """Show on stderr what `fraction` gives, for as long as the block runs."""
    if not wanted or sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    ended = threading.Event()
    thread = threading.Thread(target=_draw, args=(title[:40], fraction, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(DELAY)


def _draw(title: str, fraction: Callable[[], float], ended: threading.Event) -> None:
    if ended.wait(DELAY):
        return
    from tqdm import tqdm  # only now, since most computations have ended

    with tqdm(desc=title, total=1.0, initial=min(fraction(), 1.0), bar_format=_FORMAT, leave=False) as bar:
        while not ended.wait(INTERVAL):
            bar.n = min(fraction(), 1.0)
            bar.refresh()
