"""What another policy would have earned on a log: `evaluate`, `replay`, and ranking models."""
