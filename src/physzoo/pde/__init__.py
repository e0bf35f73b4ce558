"""Solvers of known equations, and maps between fields."""
