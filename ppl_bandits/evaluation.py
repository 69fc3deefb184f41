"""What `pb.evaluate` and `pb.replay` return and warn of."""

from ppl_bandits.analysis.off_policy.result import Evaluation, OverlapWarning

__all__ = ["Evaluation", "OverlapWarning"]
