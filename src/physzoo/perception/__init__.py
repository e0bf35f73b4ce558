"""From pictures to a few coordinates."""
