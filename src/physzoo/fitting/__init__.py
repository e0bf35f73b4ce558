"""From runs to a fitted model."""
