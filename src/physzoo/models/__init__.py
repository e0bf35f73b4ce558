"""One file per family, and the table of their names."""
