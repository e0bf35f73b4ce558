"""Families that are linear in their weights."""
