"""Killing a process in the middle of a write. This imports no ndfold, so that any release can use it."""

import itertools
import os
import signal
import sys

CHANGES = ("mkdir", "pwrite", "truncate", "fsync", "rename", "replace", "link", "unlink", "rmdir")


def die_before(step):
    """Have this process killed just before its change number `step` to the disk."""
    steps = itertools.count()

    def fatal(call):
        def counted(*args, **options):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **options)

        return counted

    sys.dont_write_bytecode = True
    for name in CHANGES:
        setattr(os, name, fatal(getattr(os, name)))
