"""The Langevin kernel, the pool of chains that it moves, and its face for NumPyro."""
