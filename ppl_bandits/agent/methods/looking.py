"""Looking at the posterior, which changes no later decision."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import (
    arm_changes,
    best_arm,
    judging,
    maturing,
    posterior,
    propensities,
    reading,
)
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import AgentState, View, read_only
from ppl_bandits.data.arms import Label
from ppl_bandits.model.predictive import Wanted

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.figure import Figure

DRAWS = 4096
LEVEL = 0.95


class LookingMethods(AgentState):
    @read_only
    def draw(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        size: int = 1,
        seed: int | None = None,
    ) -> np.ndarray:
        """Draw the arms' values from the posterior.

        Like every read-only method, it changes no later decision.

        Parameters
        ----------
        context, arm_context
            As for `select`.
        size
            The number of draws. None of them is a repeat of another.
        seed
            Makes the result repeatable.

        Returns
        -------
        numpy.ndarray
            Of shape `(size, arms)`.
        """
        size = _options.whole_number("size", size)
        now, request, present, rng = self._asked(context, arm_context, seed)
        values = posterior.value_draws(now.setup.arms, now.running, rng, request, size, present)
        return values[:, present]

    @read_only
    def probabilities(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        draws: int = DRAWS,
        seed: int | None = None,
    ) -> dict[Label, float]:
        """Estimate each candidate's chance that `select` returns it.

        Parameters
        ----------
        context, arm_context, among
            As for `select`.
        draws
            The number of imagined decisions behind the estimate.
        seed
            Makes the result repeatable.

        Returns
        -------
        dict
            The chances by label, which sum to 1.
        """
        draws = _options.whole_number("draws", draws)
        asked = context, arm_context, seed, among, maturing.for_decisions
        now, request, candidates, rng = self._asked(*asked)
        chances = propensities.of_candidates(now, rng, request, candidates, draws)
        return dict(zip(now.setup.arms.at(candidates), chances.tolist(), strict=True))

    @read_only
    def summary(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        draws: int = DRAWS,
        seed: int | None = None,
    ) -> "pandas.DataFrame":
        """Tabulate what is known of each arm's value.

        Parameters
        ----------
        context, arm_context
            As for `select`.
        level
            The posterior probability of the interval, which has equal tails.
        draws
            The number of posterior draws behind the figures.
        seed
            Makes the result repeatable.

        Returns
        -------
        pandas.DataFrame
            By arm: its `pulls`; the `mean`, `lower` and `upper` of its value; `p_best`, the chance
            that it is best; and `expected_loss`, its mean shortfall from the best. Under a
            requirement only arms that meet it can be best, and `p_qualifies` is the chance of that.
            Where an arm fails it, its shortfall is the whole range of the arms' values.
        """
        from ppl_bandits.agent import summary

        level, draws = _options.share("level", level), _options.whole_number("draws", draws)
        now, request, present, rng = self._asked(context, arm_context, seed)
        arms, bandit, require = now.setup.arms, now.running, now.setup.require
        found = posterior.guarded_draws(arms, bandit, rng, request, draws, present, require)
        values, margins = (x if x is None else x[:, present] for x in found)
        pulls = bandit.history.pulls[present]
        return summary.table(arms.at(present), pulls, values, level, margins)  # type: ignore[arg-type]

    def plot(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        seed: int | None = None,
    ) -> "Figure":
        """Draw the table from `summary`, for up to 30 arms.

        Parameters
        ----------
        context, arm_context, level, seed
            As for `summary`.

        Returns
        -------
        matplotlib.figure.Figure
            The arms' intervals and their chances of being best.
        """
        from ppl_bandits.agent import summary

        table = self.summary(context, arm_context=arm_context, level=level, seed=seed)
        return summary.plot(table, level)

    @read_only
    def segments(
        self,
        contexts: Any,
        by: Any,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        draws: int = DRAWS,
        seed: int | None = None,
    ) -> "pandas.DataFrame":
        """Tabulate which arm wins for whom.

        An arm's value in a segment is its average over that segment's contexts.

        Parameters
        ----------
        contexts, arm_context
            An audience, as for `select_batch`.
        by
            A column of the contexts, a list of columns, or a label for each context. The model
            need not read it. There may be up to 1,000 segments.
        level, draws, seed
            As for `summary`.

        Returns
        -------
        pandas.DataFrame
            The columns of `summary`, by segment and arm. `pulls` are those of the whole arm.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.LinearGaussian(), ["a", "b"], categories={"os": 5})
        >>> visitors = {"os": ["ios", "ios", "linux", "linux"]}
        >>> agent.update_batch(["a", "b", "a", "b"], [1, 0, 0, 1], visitors, counts=[50] * 4)
        >>> agent.segments(visitors, "os")["p_best"].unstack().idxmax(axis=1).to_dict()
        {'ios': 'a', 'linux': 'b'}
        """
        from ppl_bandits.agent import segments

        level, draws = _options.share("level", level), _options.whole_number("draws", draws)
        keys = segments.keys_of(contexts, by)
        now, requests = self._read(partial(segments.audience, contexts, arm_context, len(keys)))
        return segments.table(
            now, now.streams.for_reading(seed).generator(), requests, keys, draws, level
        )

    def plot_segments(
        self,
        contexts: Any,
        by: Any,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        seed: int | None = None,
    ) -> "Figure":
        """Draw the table from `segments`, for up to 24 segments and 10 arms.

        Parameters
        ----------
        contexts, by, arm_context, level, seed
            As for `segments`.

        Returns
        -------
        matplotlib.figure.Figure
            For each segment, the arms' intervals and their chances of being best.
        """
        from ppl_bandits.agent import segments

        table = self.segments(contexts, by, arm_context=arm_context, level=level, seed=seed)
        return segments.plot(table, level)

    @read_only
    def best_arm(
        self,
        delta: float = 0.05,
        *,
        context: Any = None,
        arm_context: Any = None,
        epsilon: float = 0.0,
        threshold: str = "auto",
        rule: str = "chernoff",
        norm_bound: float | None = None,
        seed: int | None = None,
    ) -> Verdict:
        """Say which arm looks best, and whether the evidence is enough to stop and name it.

        It may be asked after every observation, whatever policy gathered them. The rules are those
        of Garivier and Kaufmann (2016) and Shang et al. (2020). With a default reward, it reads
        only the decisions that have matured. Under a requirement, it names the best arm that
        meets it.

        Parameters
        ----------
        delta
            The chance allowed of ever stopping on a wrong arm.
        context, arm_context
            The request for which the arms are compared, as for `select`.
        epsilon
            An arm that is within this of the best does not count as wrong.
        threshold
            "auto" is a proven one where there is a proof, and otherwise "approximate". "proven"
            refuses where there is none, and "heuristic" is the one of the papers' experiments.
        rule
            "chernoff" compares a likelihood ratio with the threshold, and "bayesian" the posterior
            chance that the arm is best.
        norm_bound
            A bound on the length of `LinearArms`' weights, which their proven threshold needs.
        seed
            Makes the result repeatable.

        Returns
        -------
        Verdict
            Its `arm`, whether to `stop`, and the standing of that `guarantee`. It prints as a
            sentence.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact")
        >>> agent.update_batch(["a", "a", "b", "b"], [1, 0, 1, 0], counts=[100, 900, 200, 800])
        >>> verdict = agent.best_arm(delta=0.01)
        >>> verdict.arm, verdict.stop, verdict.guarantee
        ('b', True, 'proven')
        """
        asked = context, arm_context, seed, None, maturing.for_verdicts
        now, request, present, rng = self._asked(*asked)
        arms, bandit = now.setup.arms, now.running
        draws = best_arm.Draws(
            partial(posterior.value_draws, arms, bandit, rng, request, watched=present),
            partial(posterior.paired_draws, bandit, rng, request),
            now.setup.require,
            partial(bandit.evaluator.margins, request=request),
        )
        verdict = best_arm.judge(
            bandit,
            arms,
            draws,
            delta=delta,
            epsilon=epsilon,
            threshold=threshold,
            rule=rule,
            norm_bound=norm_bound,
        )
        return best_arm.with_decisions(
            verdict, now, 0 if now.young else len(self._ledger.overdue())
        )

    @read_only
    def posterior(
        self,
        draws: int = 1000,
        chains: int = 4,
        *,
        log_likelihood: bool = False,
        predictive: bool = False,
        max_observations: int | None = None,
        seed: int | None = None,
    ) -> "xarray.DataTree":
        """Draw the model's parameters from the posterior, for ArviZ.

        With `log_likelihood` or `predictive`, the result is for judging the model. It then ignores
        the sampler's `gamma` and `output_noise`, and any decisions that have not matured. A row is
        listed as so many observations as its count and weight say, with a fraction rounded up or
        down by chance. Agents with the same rows and weights list the same observations.

        Parameters
        ----------
        draws, chains
            The length and number of the chains. They all start from the agent's own state, so
            their R-hat shows slow mixing, but not a mode that the agent has never found.
        log_likelihood
            Add the group of that name, for `arviz.loo` and `arviz.compare`.
        predictive
            Add the groups `observed_data` and `posterior_predictive`, for ArviZ's predictive plots.
        max_observations
            List only a sample of so many observations. The posterior is still that of all.
        seed
            Makes the result repeatable.

        Returns
        -------
        xarray.DataTree
            Its `posterior` has the latent sites, and the deterministic ones that read no data. The
            arms' labels and the categories' levels are coordinates.

        Examples
        --------
        >>> import arviz
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact")
        >>> agent.update_batch(["a", "a", "b", "b"], [1, 0, 1, 0], counts=[10, 40, 20, 30])
        >>> scores = arviz.loo(agent.posterior(log_likelihood=True, seed=0))
        >>> print(scores.n_data_points, round(scores.elpd))
        100 -61
        """
        draws = _options.whole_number("draws", draws)
        chains = _options.whole_number("chains", chains)
        wanted = Wanted(bool(log_likelihood), bool(predictive))
        if max_observations is not None:
            max_observations = _options.whole_number("max_observations", max_observations)
        # The default that stands in for a reward which may yet come is no observation.
        view = maturing.for_verdicts if any(wanted) else maturing.for_summaries
        now, _ = self._read(lambda now: (now if now.bandit is None else now.ready({}), None), view)
        rng = now.streams.for_reading(seed).generator()
        if any(wanted):
            return judging.judged_tree(now, rng, draws, chains, wanted, max_observations)
        setup, bandit = arm_changes.present_only(now.setup, now.running)
        drawn = posterior.parameter_draws(setup, bandit, rng, draws, chains)
        return posterior.labelled_tree(setup, bandit, drawn, now.categories, now.columns)

    def _asked(
        self,
        context: Any,
        arm_context: Any,
        seed: int | None,
        among: Iterable[Label] | None = None,
        view: View = maturing.for_summaries,
    ) -> tuple[Experiment, Tree, np.ndarray, np.random.Generator]:
        """A snapshot, a request, the candidates, and random numbers that no decision uses."""

        def read(now: Experiment) -> tuple[Experiment, Any]:
            candidates = now.setup.arms.candidates(among)
            now, request = reading.request(now, context, arm_context, candidates)
            return now, (request, candidates)

        now, (request, candidates) = self._read(read, view)
        return now, request, candidates, now.streams.for_reading(seed).generator()
