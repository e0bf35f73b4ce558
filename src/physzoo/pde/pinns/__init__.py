"""Physics-informed networks that solve an equation from its text."""
