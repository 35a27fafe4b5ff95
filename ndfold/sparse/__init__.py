"""Rewrites of work on sparse arrays into stages that cost only their stored values.

An expression over sparse arrays has a pattern, the union of theirs, and a background: its value
everywhere else. `rewriting.py` gives a sparse stage to each reduction whose background is simple enough,
and puts that stage's output in its place. What remains is planned as dense work, to which a sparse source
gives one dense block at a time.
"""
