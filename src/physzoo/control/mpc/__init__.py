"""Model-predictive control: its problem, its two planners, and the call that joins them."""
