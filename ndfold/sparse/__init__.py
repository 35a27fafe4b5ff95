"""Work on sparse arrays, at the cost of their stored values.

An expression over sparse arrays has a pattern, the union of theirs, and a background: its value
everywhere else. `resolver.py` computes each reduction whose background is simple enough from the
pattern alone, and puts the result in its place. What remains goes to the dense engine, to which a
sparse source gives one dense block at a time.
"""
