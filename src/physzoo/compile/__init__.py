"""Small torch functions, traced to scalar programs that run without per-operation overhead."""
