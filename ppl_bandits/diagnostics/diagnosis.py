"""`pb.diagnose`: whether the draws behind an agent's next decisions follow its posterior."""

from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import pandas
import xarray

from ppl_bandits._utils import _options, _progress
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits._utils._view import View, cells
from ppl_bandits.agent import posterior
from ppl_bandits.agent.access import experiment_of, read_only_stream, require_agent, snapshot_at
from ppl_bandits.agent.agent import Agent
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import read_only
from ppl_bandits.agent.setup import Setup
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.categories import as_codes
from ppl_bandits.diagnostics import plots, table, verdict
from ppl_bandits.diagnostics.reference import (
    NUTS,
    Reference,
    check_choice,
    draw_reference,
    intended_gamma,
)
from ppl_bandits.diagnostics.report import Report, Status
from ppl_bandits.errors import InputError
from ppl_bandits.langevin import problems
from ppl_bandits.model.bound import CONTEXTS

# Many short chains, since one long one would have time to forget a bad state.
CHAINS = 20
DRAWS = 5000
MAX_NUMBERS = 5 * 10**7

_KEY = (
    "W{p:g} is the Wasserstein distance in posterior sd, and KS the Kolmogorov-Smirnov distance. "
    "In brackets is the floor: what perfect draws would show. A * marks heavy tails, where KS "
    "alone decides. Bias is in posterior sd. Tail is how many times too often the worst tail is "
    "visited. Lag 1 is the correlation of successive draws. "
    "Chosen is the arm's chance under Thompson sampling, with its error."
)


@read_only
def diagnose(
    agent: Agent,
    *,
    context: Any = None,
    arm_context: Any = None,
    reference: Any = "auto",
    draws: int = DRAWS,
    p: float = 2,
    seed: int | None = None,
) -> Report:
    """Judge the draws that the agent's decisions use. It changes no later decision.

    Parameters
    ----------
    agent
        The agent, with the rows that it has now.
    context, arm_context
        The request at which to judge the arms' values. By default, one from the agent's rows.
    reference
        "auto" is the exact posterior for a family, and otherwise "nuts". A family stands for a
        NumPyro function that is the same model.
    draws
        How many, at least 1,000, in 20 chains that each carry on from the agent's state.
    p
        The order of the Wasserstein distance.
    seed
        Makes the result repeatable.

    Returns
    -------
    Report
        Its `status` is "pass", "fail" or "inconclusive". Its `table` has the distances from the
        reference, for each arm's value and each parameter.

    Examples
    --------
    >>> agent = pb.Agent(pb.families.Gaussian(), 2, seed=0)
    >>> agent.update_batch([0, 0, 1], [0.3, 0.9, -1.2])
    >>> pb.diagnose(agent, seed=0).status
    'pass'
    """
    require_agent(agent)
    check_choice(reference)
    draws = _options.whole_number("draws", draws, 1000)
    if not isinstance(p, Real) or not 1 <= float(p) <= 8:
        raise InputError(f"p must be a number from 1 to 8, not {p!r}.")
    given, notes = {"context": context, "arm_context": arm_context}, []
    now = experiment_of(agent)
    if context is None and arm_context is None and (borrowed := _recorded_request(now)):
        given |= borrowed
        names = " and ".join(borrowed)
        notes = [f"Values were judged at the {names} of recorded rows. You can pass your own."]
    (setup, bandit, request), stream = snapshot_at(agent, **given), read_only_stream(agent, seed)
    with _progress.showing("Diagnosing"):
        return judge(setup, bandit, request, stream, reference, draws, float(p), notes)


def _recorded_request(now: Experiment) -> dict[str, Tree]:
    """The latest context of the busiest arm, and the latest distinct candidates."""
    shown, n_arms = now.example, len(now.setup.arms.present)
    if now.bandit is not None and now.bandit.history.total:
        history = now.bandit.history
        shown = (
            history.take(history.places(int(history.sizes.argmax())))[0] if now.size else now.shown
        )
    picks: dict[str, Any] = {"context": -1}
    if "arm_context" in shown:
        columns = [x.reshape(len(x), -1)[::-1] for x in jax.tree.leaves(shown["arm_context"])]
        latest = np.sort(np.unique(np.hstack(columns), axis=0, return_index=True)[1])
        picks["arm_context"] = -1 - np.resize(latest, n_arms)
    found = {k: jax.tree.map(itemgetter(picks[k]), shown[k]) for k in CONTEXTS if k in shown}
    return {name: as_codes(now.categories, x) for name, x in found.items()}


def check_size(bandit: Bandit, draws: int) -> None:
    model = bandit.model
    quantities = model.n_posteriors * model.density.dim + model.n_arms
    if quantities * draws > MAX_NUMBERS:
        raise InputError(
            f"{draws:,} draws of {quantities:,} parameters and values are over the limit of "
            f"{MAX_NUMBERS:,} numbers. Use at most {MAX_NUMBERS // quantities:,} draws, "
            "or diagnose an agent with fewer arms."
        )


def judge(
    setup: Setup,
    bandit: Bandit,
    request: Tree,
    stream: Stream,
    choice: Any = "auto",
    draws: int = DRAWS,
    p: float = 2,
    notes: list[str] | None = None,
) -> Report:
    check_size(bandit, draws)
    stages = _progress.each_of(("reference", "draws", "measures"))
    next(stages)
    reference = draw_reference(setup, bandit, request, choice, draws, stream)
    next(stages)
    drawn = posterior.chains_of_draws(bandit, stream.generator(), request, CHAINS, draws // CHAINS)
    next(stages)
    tree = posterior.as_tree(setup, bandit, drawn)
    ours, theirs = (table.columns_of(x, setup.arms.labels) for x in (tree, reference.tree))
    measured = table.measure(
        np.random.default_rng(stream.take()), drawn, ours, theirs, reference, p
    )
    next(stages, None)
    measured["problem"] = [verdict.problem(row) for row in measured.itertuples()]
    measured["ok"] = measured["problem"] == ""

    status, headline, findings = _conclude(setup, bandit, measured, reference)
    faults = np.bitwise_or.reduce(drawn.faults, axis=None)
    findings += [
        f"The sampler warns that {text}"
        for bit, text in problems.by_bit(bandit.posteriors.advice)
        if faults & bit
    ]
    if divergences := int(measured["divergences"].max()):
        findings.append(f"Divergences occurred in up to {divergences:,} of an arm's draws.")
    if status == "fail" and not isinstance(choice, str):
        findings.append(f"This assumes that the model is the same as {choice!r}.")
    if (intended_gamma(setup) != 1).any():
        findings.append("The reference is the posterior raised to the sampler's gamma.")

    groups = {name: node.dataset for name, node in tree.children.items()}
    for name, node in reference.tree.children.items():
        groups["reference" if name == "posterior" else "reference_stats"] = node.dataset
    plot = partial(plots.diagnosis, measured, ours, theirs, reference.name, p)
    view = View("Sampler diagnosis", _as_text(measured, p), _KEY.format(p=p), plot)
    everything = xarray.DataTree.from_dict(groups)
    return Report(status, headline, (*findings, *(notes or ())), measured, everything, view)


def _conclude(
    setup: Setup, bandit: Bandit, measured: pandas.DataFrame, reference: Reference
) -> tuple[Status, str, list[str]]:
    observations = int(np.sum(bandit.history.pulls))
    counted = f"{observations:,} observation{'s' * (observations != 1)}"
    subject = f"After {counted}, the draws of {type(setup.sampler).__name__}"
    kinds = set(measured["problem"]) - {""}
    # These failures need no reference to show them.
    if reference.doubts and not kinds & {"not finite", "stuck"}:
        findings = [f"For {reference.name}, {doubt}." for doubt in reference.doubts[:8]]
        findings += _about_the_reference(reference)
        reason = f"{reference.name}, the reference, is itself unreliable here"
        return "inconclusive", f"{subject} cannot be judged: {reason}.", findings
    if not kinds:
        return "pass", f"{subject} agree with {reference.name}.", []
    findings = [*verdict.describe(measured), verdict.advice(setup.sampler, kinds)]
    return "fail", f"{subject} do not follow {reference.name}.", findings


def _about_the_reference(reference: Reference) -> list[str]:
    if reference.name != NUTS:
        return ["Centre the data on 0."]
    causes = {
        "diverged": "Divergences suggest a funnel or a wall in the likelihood. Try tighter priors.",
        "disagree": "Chains that disagree suggest several modes, which NUTS cannot weigh. If "
        "parameters can swap roles, order or fix them.",
    }
    found = [text for sign, text in causes.items() if any(sign in x for x in reference.doubts)]
    return [*found, "pb.diagnostics.calibration needs no reference."]


def _as_text(t: pandas.DataFrame, p: float) -> pandas.DataFrame:
    stars = t["heavy_tails"].map({True: "*", False: ""})
    return pandas.DataFrame(
        {
            f"W{p:g}": cells("{:.2f} ({:.2f}){}", t["wasserstein"], t["floor"], stars),
            "KS": cells("{:.2f} ({:.2f})", t["ks"], t["ks_floor"]),
            "bias": cells("{:+z.2f}", t["bias"]),
            "sd ratio": cells("{:.2f}", t["sd_ratio"]),
            "tail": cells("{:.2f}", t["tail_ratio"]),
            "R-hat": cells("{:.2f}", t["r_hat"]),
            "ESS": cells("{:,.0f}", t["ess"]),
            "lag 1": cells("{:z.2f}", t["autocorrelation"]),
            "chosen": cells("{:.2f} ({:+z.2f})", t["chance"], t["chance_error"]),
            "problem": t["problem"],
        }
    )
