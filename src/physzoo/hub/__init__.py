"""Loading, sharing and exporting saved models."""
