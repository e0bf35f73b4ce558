"""From runs to short equations, and how far they can be trusted."""
