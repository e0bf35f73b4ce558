"""What a model's state must obey."""
