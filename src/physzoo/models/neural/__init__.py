"""Families whose rates or steps come from a plain network."""
