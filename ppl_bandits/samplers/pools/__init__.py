"""The default sampler behind the seam: a stack of pools, for a live agent or a simulation."""
