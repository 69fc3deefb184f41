"""`jax.jit` with the compiler options that suit this package's programs."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
from jax.experimental.xla_metadata import xla_metadata_call

# Up to this many parameters, plain loops beat the libraries of linear algebra.
SMALL = 32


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


def one_kernel[F: Callable[..., Any]](function: F, dim: int) -> F:
    """Ask XLA to compile all of a small model's `function` to one loop nest on a CPU.

    Each kernel costs about a microsecond to start, and a round has hundreds. XLA ignores the
    request where it cannot meet it, as when the function multiplies matrices or calls LAPACK.
    """
    if dim > SMALL or jax.default_backend() != "cpu":
        return function
    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")
