"""Compiling for a test's own programs. The package's are always compiled as users get them."""

from functools import partial

import jax

# For a program that runs so briefly that optimising it would cost more than it saves.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
