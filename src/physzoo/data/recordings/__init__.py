"""Robots' and data loggers' own formats, in which each signal has a clock of its own."""
