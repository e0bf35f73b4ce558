"""Controllers and guards that need a model and no training."""
