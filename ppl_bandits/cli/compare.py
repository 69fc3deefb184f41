"""`ppl-bandits compare`."""

from pathlib import Path

from ppl_bandits.agent.agent import Agent
from ppl_bandits.cli import model_file
from ppl_bandits.diagnostics import comparison
from ppl_bandits.diagnostics.report import Report


def run(
    path: Path, samplers: list[str], policy: str, *, runs: int, horizon: int, seed: int
) -> Report:
    model, arms, settings, env = model_file.load(path)
    first = next(iter(samplers), "sgld")
    agent = Agent(model, arms, sampler=first, policy=policy, seed=seed, **settings)
    return comparison.compare(agent, env, samplers=samplers, horizon=horizon, runs=runs, seed=seed)
