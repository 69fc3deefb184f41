"""The Langevin kernel for NumPyro's `MCMC`. A pool tunes it, so it stands above `smc`."""
