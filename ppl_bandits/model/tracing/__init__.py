"""Reads jaxprs, and knows nothing of models. `flow` is the one walker, which the rest build on."""
