"""ND4J's buffer ops: offsets and increments are slices, and the target is any NumPy view."""

import numpy as np

import ndfold as nf

x = nf.arange(8.0)
y = nf.arange(12.0) * 10
z = np.zeros(9)

# x at offset 0 and increment 2, y at offset 1 and increment 3, into z at offset 1 and increment 2.
nf.store(x[0::2] + y[1::3], z[1::2])
print("strided add:     ", z)

# Reversed subtraction, 100 - z, in place.
nf.rsub(z[1::2], 100, out=z[1::2])
print("reversed sub:    ", z)

# The source and the target may overlap. The result is NumPy's.
nf.copy(z[:-1], out=z[1:])
print("overlapping copy:", z)

# On a lazy array, an update writes nothing: it rebinds x to a new expression.
x[2:5] += y[:3]
print("lazy update:     ", x.compute())
