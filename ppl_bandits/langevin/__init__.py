"""The Langevin sampler: gradient estimates, dynamics, and the NumPyro kernels."""
