"""Thompson sampling on any NumPyro model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_bandits import (
        diagnostics,
        envs,
        evaluation,
        families,
        forgetting,
        models,
        policies,
        samplers,
        theory,
        tuning,
    )
    from ppl_bandits.agent.agent import Agent
    from ppl_bandits.analysis.off_policy.evaluate import evaluate
    from ppl_bandits.analysis.off_policy.replay import replay
    from ppl_bandits.diagnostics.comparison import compare
    from ppl_bandits.diagnostics.diagnosis import diagnose
    from ppl_bandits.envs.protocol import Environment
    from ppl_bandits.errors import ModelError, SamplerError, SamplerWarning, StorageError
    from ppl_bandits.kernels.mcmc import SGLD, ULA
    from ppl_bandits.policies.protocol import Policy
    from ppl_bandits.samplers.protocol import Sampler
    from ppl_bandits.simulation.identify import identify
    from ppl_bandits.simulation.simulate import simulate

__all__ = [
    "SGLD",
    "ULA",
    "Agent",
    "Environment",
    "ModelError",
    "Policy",
    "Sampler",
    "SamplerError",
    "SamplerWarning",
    "StorageError",
    "compare",
    "diagnose",
    "diagnostics",
    "envs",
    "evaluate",
    "evaluation",
    "families",
    "forgetting",
    "identify",
    "models",
    "policies",
    "replay",
    "samplers",
    "simulate",
    "theory",
    "tuning",
]

# JAX and NumPyro take seconds to import, so each name loads on first use.
_HOMES = {
    "SGLD": "kernels.mcmc",
    "ULA": "kernels.mcmc",
    "Agent": "agent.agent",
    "Environment": "envs.protocol",
    "ModelError": "errors",
    "Policy": "policies.protocol",
    "Sampler": "samplers.protocol",
    "SamplerError": "errors",
    "SamplerWarning": "errors",
    "StorageError": "errors",
    "compare": "diagnostics.comparison",
    "diagnose": "diagnostics.diagnosis",
    "evaluate": "analysis.off_policy.evaluate",
    "replay": "analysis.off_policy.replay",
    "identify": "simulation.identify",
    "simulate": "simulation.simulate",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
