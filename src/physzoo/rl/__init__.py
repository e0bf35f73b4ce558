"""Policies learned in a model's imagination."""
