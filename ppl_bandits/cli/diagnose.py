"""`ppl-bandits diagnose`."""

from pathlib import Path

from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.cli import model_file
from ppl_bandits.diagnostics import comparison
from ppl_bandits.diagnostics.diagnosis import check_size
from ppl_bandits.diagnostics.report import Report
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.simulation.simulate import fit_together, play


def run(
    path: Path, sampler: str, policy: str, reference: str, *, horizon: int, draws: int, seed: int
) -> Report:
    model, arms, settings, env = model_file.load(path)
    agent = Agent(model, arms, sampler=sampler, policy=policy, seed=seed, **settings)
    return _diagnosed(agent, env, reference, horizon, draws, seed)


@read_only
def _diagnosed(
    agent: Agent, env: Environment, reference: str, horizon: int, draws: int, seed: int
) -> Report:
    setup, bandit = fit_together(agent, env)
    check_size(bandit, draws)
    played = play(setup, bandit, env, horizon=horizon, runs=1, seed=seed, progress=None)
    _, stream = Stream.spawn(seed, 2)
    return comparison.diagnose_first_run(played, env, stream, choice=reference, draws=draws)
