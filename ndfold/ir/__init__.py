"""The intermediate form: immutable nodes, elementwise ops, folds and index arithmetic."""
