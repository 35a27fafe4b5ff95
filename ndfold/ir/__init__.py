"""The expression language: immutable nodes, elementwise ops, folds and index arithmetic."""
