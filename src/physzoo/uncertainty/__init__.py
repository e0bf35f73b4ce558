"""Prediction intervals, and the posterior of the weights."""
