"""Families on grids and graphs."""
