"""Rules for choosing an arm, and the evidence that a plug-in policy is handed."""

from ppl_bandits.policies.baselines import LUCB, RoundRobin, TrackAndStop
from ppl_bandits.policies.budget import SequentialHalving, SuccessiveRejects
from ppl_bandits.policies.information import InformationDirected
from ppl_bandits.policies.linear import GAllocation, GreedyT3C, LinGapE, XYAllocation
from ppl_bandits.policies.lingame import LinGame, LinGameC
from ppl_bandits.policies.protocol import Evidence
from ppl_bandits.policies.regret import UCB, Thompson, Uniform
from ppl_bandits.policies.top_two import EBTCI, T3C, TTEI, TTTS

__all__ = [
    "EBTCI",
    "LUCB",
    "T3C",
    "TTEI",
    "TTTS",
    "UCB",
    "Evidence",
    "GAllocation",
    "GreedyT3C",
    "InformationDirected",
    "LinGame",
    "LinGameC",
    "LinGapE",
    "RoundRobin",
    "SequentialHalving",
    "SuccessiveRejects",
    "Thompson",
    "TrackAndStop",
    "Uniform",
    "XYAllocation",
]
