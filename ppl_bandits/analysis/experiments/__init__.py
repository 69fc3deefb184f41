"""Which arm of a logged experiment is best, and the checks on that verdict."""
