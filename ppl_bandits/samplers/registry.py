"""From what a user passes as `sampler=` to a sampler."""

from functools import partial
from importlib.metadata import entry_points
from typing import Any

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from ppl_bandits._utils._compile import Static
from ppl_bandits._utils._numerics import bytes_of
from ppl_bandits.data.history import History
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.kernels import mcmc
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.samplers.capabilities import capabilities
from ppl_bandits.samplers.compiled import Compiled
from ppl_bandits.samplers.kernel import Kernel
from ppl_bandits.samplers.langevin import SGLD, ULA
from ppl_bandits.samplers.mapped import Mapped
from ppl_bandits.samplers.posteriors import Posteriors
from ppl_bandits.samplers.protocol import Sampler

GROUP = "ppl_bandits.samplers"
# No sampler's state is near its limit below this many entries of the posteriors' covariances.
_SURELY_SMALL = 10**5

# Our own kernels need no adapter: they have samplers that keep a pool.
_OWN_KERNELS: dict[type, type] = {mcmc.SGLD: SGLD, mcmc.ULA: ULA}


def resolve(sampler: Any) -> Sampler:
    if isinstance(sampler, str):
        registered = entry_points(group=GROUP)
        if sampler not in registered.names:
            raise InputError(
                f"No sampler is named {sampler!r}. "
                f"The installed ones are {', '.join(sorted(registered.names))}."
            )
        sampler = registered[sampler].load()
    if isinstance(sampler, type):
        sampler = _OWN_KERNELS.get(sampler, sampler)
        sampler = Kernel(sampler) if issubclass(sampler, MCMCKernel) else sampler()
    if not isinstance(sampler, Sampler) and not capabilities(sampler).begin:
        raise InputTypeError(
            "sampler must be a name, a NumPyro kernel class (NUTS, not NUTS(model)), or an object "
            f"with the methods init, observe and draw, not {sampler!r}."
        )
    return sampler


def begin(sampler: Sampler, evaluator: Evaluator, history: History, entropy: int) -> Posteriors:
    """The sampler's posteriors of these rows, on the host."""
    on_host = capabilities(sampler).begin or partial(Compiled.begin, sampler)
    return on_host(evaluator, history, entropy)


def precision(sampler: Sampler) -> np.dtype:
    """The type in which a live agent keeps real numbers."""
    return np.dtype(capabilities(sampler).precision or jax.dtypes.canonicalize_dtype(float))


def state_bytes(sampler: Sampler, evaluator: Evaluator, sizes: np.ndarray) -> int:
    """The memory that its posteriors take with so many rows each, or 0 if that is surely small."""
    model = evaluator.model
    if of_one := capabilities(sampler).state_bytes:
        shared = np.count_nonzero(np.bincount(evaluator.alike[sizes == 0]))
        return int(shared + np.count_nonzero(sizes)) * of_one(model.density.dim)
    if model.n_posteriors * model.density.dim**2 < _SURELY_SMALL:
        return 0
    mapped = Mapped(model, Static(sampler))
    return bytes_of(jax.eval_shape(lambda x: mapped.init(jax.random.key(0), x), evaluator.targets))
