"""Trees of rigid bodies."""
