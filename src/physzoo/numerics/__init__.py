"""Solvers that know nothing of dynamics. Each is written once."""
