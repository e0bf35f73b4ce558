"""Loading and sharing saved models."""
