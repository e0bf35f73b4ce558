"""Maps from one function to another, with no time: a forcing or a load to its response."""
