"""The stage that runs programs on the stored values of sparse arrays."""
