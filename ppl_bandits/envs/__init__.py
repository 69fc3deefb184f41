"""Simulated worlds for `pb.simulate`."""

from ppl_bandits.envs.data import Classification, Empirical
from ppl_bandits.envs.delayed import Delayed
from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.parametric import Bernoulli, Gaussian, Linear, Poisson
from ppl_bandits.envs.protocol import Round
from ppl_bandits.envs.switching import Switching

__all__ = [
    "Bernoulli",
    "Classification",
    "Delayed",
    "Empirical",
    "FromModel",
    "Gaussian",
    "Linear",
    "Poisson",
    "Round",
    "Switching",
]
