"""`jax.jit` with the compiler options that suit this package's programs."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax


@cache
def _options(runs_once: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options = {
        # XLA's library reductions are many times slower than its own on small batched arrays.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # Levels above 1 take half as long again to compile, and run no faster.
        "xla_backend_optimization_level": 0 if runs_once else 1,
    }
    if jax.config.read("jax_disable_most_optimizations"):
        del options["xla_backend_optimization_level"]
    try:
        jax.jit(lambda: 0).lower().compile(compiler_options=options)
    except jax.errors.JaxRuntimeError:
        return {}  # The first is experimental, so a later XLA may not know it.
    return options


@cache
def jitted(function: Callable[..., Any], runs_once: bool = False, **settings: Any) -> Any:
    """Ask only when about to call it, since finding the options starts JAX's backend."""
    return jax.jit(function, compiler_options=_options(runs_once), **settings)


def compiled(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Compile an outermost function, whose first argument is static unless `settings` differ."""
    if function is None:
        return partial(compiled, **settings)
    settings.setdefault("static_argnums", 0)
    return wraps(function)(lambda *args: jitted(function, **settings)(*args))
