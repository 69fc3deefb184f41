"""nutpie on a NumPyro model, through `from_pyfunc`."""

import time
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy

from benchmarks.posteriors.cases import Case
from benchmarks.posteriors.runs import Run, size_of

# Its default.
WARM_UP = 400
# Each of its gradients is a call from Python, so more would take minutes.
_MOST_DRAWS = 1000


def run(case: Case) -> Run:
    # Here, so that only the peer's own process needs it.
    from nutpie import sample
    from nutpie.compiled_pyfunc import from_pyfunc

    given, size = (case.model, (), case.arguments), min(size_of(case), _MOST_DRAWS)
    began = time.perf_counter()
    # Only traced, since running it would compile each of the model's operations.
    shapes = jax.eval_shape(
        lambda: initialize_model(jax.random.key(0), given[0], model_kwargs=given[2]).param_info.z
    )
    zeros, unravel = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))
    gradient = jax.jit(jax.value_and_grad(lambda z: -potential_energy(*given, unravel(z))))
    drawn: list[float] = []

    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(z.astype(zeros.dtype))
        return float(value), np.asarray(slope, float)

    def expand(z: np.ndarray) -> dict[str, Any]:
        drawn.append(time.perf_counter())
        return {"z": z}

    layout = [np.dtype(float)], [zeros.shape], ["z"]
    model = from_pyfunc(len(zeros), lambda: log_density, lambda *_: expand, *layout)
    options = {"chains": 1, "seed": 0, "save_warmup": False, "progress_bar": False}
    z = sample(model, draws=size, tune=WARM_UP, **options).posterior["z"].values[0]
    constrain = partial(constrain_fn, *given, return_deterministic=True)
    sites = jax.jit(jax.vmap(lambda z: constrain(unravel(z))))(z.astype(zeros.dtype))
    draws, drawing = jax.device_get(sites), drawn[-1] - drawn[-size - 1]
    return Run(draws, time.perf_counter() - began - drawing, drawing)
