"""Families with a state that is not measured."""
