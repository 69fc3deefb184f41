"""A stored agent as a running service, apart from HTTP: retries, upkeep and its status."""
