"""PhyFilter: a running estimate of what a model misses, for prediction and for control."""
