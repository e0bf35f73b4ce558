"""Sparse regression: the terms, the weak form and the search for a subset."""
