"""From a NumPyro function to a log prior, a per-row log likelihood and a value."""
