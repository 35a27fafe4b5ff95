"""The reductions, each declared once as a fold, a merge and a finish."""
