"""Simulation-based calibration: the rank of the truth among a sampler's draws is uniform."""

from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas
import xarray
from scipy import stats

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.bandit import Bandit
from ppl_bandits.diagnostics import verdict
from ppl_bandits.diagnostics.plots import as_text
from ppl_bandits.diagnostics.report import Report
from ppl_bandits.diagnostics.worlds import own_world
from ppl_bandits.envs.protocol import Environment
from ppl_bandits.simulation.simulate import Played, play

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 63
_ROWS = 1024
_FALSE_ALARMS = 0.01
_MAX_PANELS = 9
_KEY = (
    "Each rank is turned into a normal score. Where the sampler is right, the scores have a mean "
    "of 0 and an sd of 1; an sd above 1 means that the draws are too narrow. The p-value is the "
    "least of three tests (mean, sd and Kolmogorov-Smirnov), adjusted for the whole table. "
    "Parameters are unconstrained, and independent arms are pooled."
)


@read_only
def calibration(
    agent: Agent,
    env: Environment | None = None,
    *,
    horizon: int = 100,
    runs: int = 200,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Report:
    """Test the sampler with no reference posterior. A right one fails 1% of the time at most.

    This is simulation-based calibration (Talts et al. 2018). Each run draws a truth from the prior,
    lets an agent that has no data play against it, and ranks the truth among the agent's next
    draws.

    Parameters
    ----------
    agent
        It gives the model, the sampler and the policy. What it has learnt is ignored.
    env
        Supplies contexts, and nothing else. By default they are resampled from the agent's rows.
    horizon, runs
        The rounds in each run, and the number of runs, which is at least 20.
    seed, progress
        As for `simulate`.

    Returns
    -------
    Report
        Its `table` has a test of the mean, spread and shape of each quantity's ranks among 63
        draws. The quantities are the values, each parameter, and the log likelihood, which
        catches a sampler that ignores the data. Its `tree` has all ranks in the group `prior_sbc`.
    """
    runs = _options.whole_number("runs", runs, 20)
    _, stream = Stream.spawn(seed, 2)
    setup, bandit, world = own_world(agent, env, None, stream)
    played = play(
        setup, bandit, world, horizon=horizon, runs=runs, seed=seed, progress=progress, keep=runs
    )
    ranks = _ranks(played, world, stream)

    table = pandas.DataFrame(map(_tests, ranks.values()), pandas.Index(ranks, name="quantity"))
    table["p_value"] = np.minimum(3 * len(table) * table["p_value"], 1)
    table["ok"] = table["p_value"] > _FALSE_ALARMS
    table["problem"] = [_problem(row) for row in table.itertuples()]

    failed = table[~table["ok"]].sort_values("p_value")
    findings = [
        f"{row.problem.capitalize()}: the true {name} has normal scores of mean "
        f"{row.score_mean:+.2f} and sd {row.score_sd:.2f}."
        for name, row in failed[:5].iterrows()
    ]
    if findings:
        findings.append(verdict.advice(setup.sampler, set(failed["problem"])))
    if (setup.gamma != 1).any():
        findings.append("A gamma other than 1 is meant to leave the posterior, and so fails here.")
    headline = (
        f"The truth's ranks among the draws of {type(setup.sampler).__name__} are "
        f"{'not uniform' if len(failed) else 'consistent with uniform'}, "
        f"over {runs:,} runs of {horizon:,} rounds."
    )
    columns = {name.replace("/", "|"): (("chain", "draw"), x[None]) for name, x in ranks.items()}
    tree = xarray.DataTree.from_dict({"prior_sbc": xarray.Dataset(columns)})
    text = {
        "mean score": cells("{:+z.2f}", table["score_mean"]),
        "sd of scores": cells("{:.2f}", table["score_sd"]),
        "p-value": cells("{:.2g}", table["p_value"]),
        "problem": table["problem"],
    }
    worst = {name: ranks[name] for name in table.nsmallest(_MAX_PANELS, "p_value").index}
    view = View("Simulation-based calibration", pandas.DataFrame(text), _KEY, partial(_plot, worst))
    return Report("fail" if len(failed) else "pass", headline, tuple(findings), table, tree, view)


def _ranks(played: Played, world: Environment, stream: Stream) -> dict[str, np.ndarray]:
    """Each quantity's ranks, spread at random within their steps to be uniform on (0, 1)."""
    model, counted = played.bandit.model, []
    for run in range(played.result.sizes["run"]):
        (_, truth, bandit), request = played.endings[run], played.next_request(world, run)
        truth = np.asarray(truth)
        # The draws that decisions would use, which a pool makes without moving.
        served = bandit.served_draws(stream.generator(), _DRAWS)
        found = _quantities(
            bandit, np.concatenate([truth[None].astype(served.dtype), served]), request
        )
        counted.append([((x[1:] < x[0]).sum(0), (x[1:] == x[0]).sum(0)) for x in found])
    rng = np.random.default_rng(stream.take())
    values, log_likelihoods, parameters = (
        (below + rng.random(below.shape) * (1 + ties)) / (_DRAWS + 1)
        for below, ties in (np.swapaxes(kind, 0, 1) for kind in zip(*counted, strict=True))
    )
    names = [
        f"{name}{list(index) or ''}"
        for name, shape in model.density.latent_shapes
        for index in product(*map(range, shape))
    ]
    ranks = {name: parameters[..., i].ravel() for i, name in enumerate(names)}
    if model.joint:
        by_arm = zip(played.setup.arms.labels, values.T, strict=True)
        return {f"value[{x!r}]": own for x, own in by_arm} | _with_fit(ranks, log_likelihoods)
    return {"value": values.ravel()} | _with_fit(ranks, log_likelihoods)


def _with_fit(ranks: dict[str, np.ndarray], log_likelihoods: np.ndarray) -> dict[str, np.ndarray]:
    # Without it, a sampler that ignored the data and drew from the prior would pass.
    return ranks | {"log likelihood": log_likelihoods.ravel()}


def _quantities(bandit: Bandit, z: np.ndarray, request: Tree) -> Tree:
    evaluator, history = bandit.evaluator, bandit.history

    def log_likelihood(posterior: int) -> np.ndarray:
        total, places = np.zeros(len(z)), history.places(posterior)
        for start in range(0, len(places), _ROWS):
            data, weights = history.take(places[start : start + _ROWS])
            given = evaluator.params_of(posterior), z[:, posterior, None], data
            total += evaluator.programs.log_likelihood((len(z), len(weights)), *given)[0] @ weights
        return total

    fits = np.column_stack([log_likelihood(p) for p in range(bandit.model.n_posteriors)])
    return evaluator.values_of_many(z, request), fits, z


def _tests(ranks: np.ndarray) -> dict[str, float]:
    scores, size = stats.norm.ppf(ranks), len(ranks)
    spread = stats.chi2(size - 1).cdf(size * scores.var())
    least = min(
        2 * stats.norm.sf(abs(scores.mean()) * np.sqrt(size)),
        2 * min(spread, 1 - spread),
        stats.kstest(ranks, "uniform").pvalue,
    )
    return {"score_mean": scores.mean(), "score_sd": scores.std(), "p_value": least}


def _problem(row: Tree) -> str:
    if row.ok:
        return ""
    if row.Index == "log likelihood":
        return "wrong fit"
    if abs(row.score_mean) > abs(row.score_sd - 1):
        return "biased"
    return "too narrow" if row.score_sd > 1 else "too wide"


def _plot(ranks: dict[str, np.ndarray]) -> "Figure":
    import arviz

    tree = arviz.from_dict({"prior_sbc": {as_text(name): x[None] for name, x in ranks.items()}})
    size = (3.7 * min(len(ranks), 3), 2.9 * -(-len(ranks) // 3))
    shape = {"col_wrap": 3, "figure_kwargs": {"figsize": size, "layout": "constrained"}}
    return arviz.plot_ecdf_pit(tree, backend="matplotlib", **shape).viz["figure"].item()
