"""The Langevin kernel, on arrays with the axes (pool, parameter, chain)."""
