"""Families that are built on an energy."""
