"""From what a user passes as `sampler=` to a sampler."""

from importlib.metadata import entry_points
from typing import Any

from numpyro.infer.mcmc import MCMCKernel

from ppl_bandits.langevin import kernels
from ppl_bandits.samplers.kernel import Kernel
from ppl_bandits.samplers.langevin import SGLD, ULA
from ppl_bandits.samplers.protocol import Sampler

GROUP = "ppl_bandits.samplers"

# Our own kernels need no adapter: they have samplers that take in one row at a time.
_OWN_KERNELS: dict[type, type] = {kernels.SGLD: SGLD, kernels.ULA: ULA}


def resolve(sampler: Any) -> Sampler:
    if isinstance(sampler, str):
        registered = entry_points(group=GROUP)
        if sampler not in registered.names:
            raise ValueError(
                f"No sampler is named {sampler!r}. "
                f"The installed ones are {', '.join(sorted(registered.names))}."
            )
        sampler = registered[sampler].load()
    if isinstance(sampler, type):
        sampler = _OWN_KERNELS.get(sampler, sampler)
        sampler = Kernel(sampler) if issubclass(sampler, MCMCKernel) else sampler()
    if not isinstance(sampler, Sampler):
        raise TypeError(
            "sampler must be a name, a NumPyro kernel class (NUTS, not NUTS(model)), or an object "
            f"with the methods init, observe and draw, not {sampler!r}."
        )
    return sampler
