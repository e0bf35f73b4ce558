"""The interface that every model meets, and the ways to step it."""
