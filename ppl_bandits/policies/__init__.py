"""Rules for choosing an arm, and the evidence that a plug-in policy is handed."""

from ppl_bandits.policies.protocol import Evidence
from ppl_bandits.policies.regret import UCB, Thompson, Uniform

__all__ = ["UCB", "Evidence", "Thompson", "Uniform"]
