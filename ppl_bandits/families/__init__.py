"""Conjugate models: NumPyro models that also know their exact posterior."""

from ppl_bandits.families.linear import LinearArms, LinearGaussian
from ppl_bandits.families.scalar import Bernoulli, Gaussian, NormalInverseGamma, Poisson

__all__ = ["Bernoulli", "Gaussian", "LinearArms", "LinearGaussian", "NormalInverseGamma", "Poisson"]
