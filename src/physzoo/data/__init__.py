"""Measured runs, and the windows that learners take from them."""
