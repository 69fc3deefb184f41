"""A bandit that is used one call at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Self

import numpy as np

from ppl_bandits import _options
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import (
    choosing,
    inputs,
    learning,
    looking,
    plain_data,
    reading,
    roster,
    verdict,
)
from ppl_bandits.agent.arms import Arms, Label
from ppl_bandits.agent.core import Bandit
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import loading, saving
from ppl_bandits.agent.setup import Setup, configure

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.figure import Figure

DRAWS = 4096
LEVEL = 0.95


def _locked[**P, R](
    method: Callable[Concatenate["Agent", P], R],
) -> Callable[Concatenate["Agent", P], R]:
    @wraps(method)
    def one_at_a_time(self: "Agent", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._lock:
            return method(self, *args, **kwargs)

    return one_at_a_time


class Agent:
    """A bandit built from a NumPyro model of the reward. Threads may share one.

    Parameters
    ----------
    model
        A NumPyro function with an argument `reward`, or a member of `pb.families`.
    arms
        A list of labels (strings or integers), or a count.
    sampler
        A name such as "sgld", "nuts" or "exact", a sampler object, or a NumPyro kernel class.
    policy
        A name such as "thompson", "ucb" or "uniform", or a policy object.
    arm_params
        Further arguments of the model, each with one entry for each arm.
    example
        One row, such as `{"reward": {"bought": 1, "amount": 9.5}}`, for shapes that are needed
        before any data show them.
    floor
        The least chance of being served that every candidate has.
    seed
        Makes every decision repeatable.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        arms: int | Iterable[Label],
        *,
        sampler: Any = "sgld",
        policy: Any = "thompson",
        arm_params: Mapping[str, Any] | None = None,
        example: Mapping[str, Any] | None = None,
        floor: float = 0.0,
        seed: int | None = None,
    ) -> None:
        setup = configure(model, Arms(arms), arm_params, sampler, policy, floor)
        self.__setstate__(Experiment.start(setup, example or {}, seed))

    def __setstate__(self, now: Experiment) -> None:
        self._now, self._lock = now, threading.RLock()

    @_locked
    def __getstate__(self) -> Experiment:
        """What `copy` takes: nothing that a later call changes in place."""
        now = self._now
        return now._replace(held=now.bandit and now.bandit.detached(), looking=now.looking.copy())

    def __repr__(self) -> str:
        return f"<Agent with {len(self.arms)} arms and {self._now.total} observations>"

    @property
    def arms(self) -> list[Label]:
        """The labels of the arms that can be chosen, in the order that `draw` uses."""
        arms = self._now.setup.arms
        return arms.at(arms.present)

    @_locked
    def select(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        """Choose an arm, from `among` if that is given. Returns its label, or (label, propensity).

        `arm_context` has one entry for each candidate: each of `among`, or else each arm.
        """
        arms = self._now.setup.arms
        candidates = arms.candidates(among)
        now, request = reading.request(self._now, context, arm_context, candidates)
        eligible = arms.mask(candidates)
        after, arm = choosing.decide(now, request, eligible)
        result: Any = arms.labels[arm]
        if return_probability:
            result = result, choosing.propensity(now, request, eligible, arm)
        self._now = after
        return result

    @_locked
    def select_batch(
        self,
        contexts: Any = None,
        *,
        size: int | None = None,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        """A list of `size` labels, or one for each context, each from a fresh draw.

        `arm_context` is as for `select`, or has one such entry for each decision. With
        `return_probability`, the result is (labels, an array of their propensities).
        """
        arms = self._now.setup.arms
        candidates = arms.candidates(among)
        now, requests, size = reading.requests(self._now, contexts, arm_context, size, candidates)
        served, propensities = np.zeros(0, int), np.zeros(0)
        if size:
            self._now, served, propensities = choosing.serve(
                now, requests, size, arms.mask(candidates), return_probability
            )
        return (arms.at(served), propensities) if return_probability else arms.at(served)

    @_locked
    def rank(
        self,
        context: Any = None,
        *,
        k: int | None = None,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
    ) -> list[Label]:
        """The candidates, or the top `k`, best first in one draw. Policy and floor play no part."""
        k = k if k is None else _options.whole_number("k", k)
        candidates = self._now.setup.arms.candidates(among)
        now, request = reading.request(self._now, context, arm_context, candidates)
        self._now, order = choosing.rank(now, request, candidates)
        return now.setup.arms.at(order[:k])

    @_locked
    def update(
        self, arm: Label, reward: Any, context: Any = None, *, arm_context: Any = None
    ) -> None:
        """Learn from one outcome, however late it comes. `arm_context` is that of `arm` alone."""
        self._now = now = self._now.serving()
        index = now.setup.arms.index(arm)
        given = {"reward": reward, "context": context, "arm_context": arm_context}
        if (row := plain_data.read(now, **given)) is None:
            now, data = reading.one_row(now, **given)
            row = learning.whole_row(now, data)
        if row is None or (after := learning.one(now, index, row)) is None:
            # A batch's checks say what is wrong, and can judge a missing outcome.
            now, data = reading.one_row(now, **given)
            after = learning.many(now, np.array([index], np.int32), data, np.ones(1, np.int32))
        self._now = after

    @_locked
    def update_batch(
        self,
        arms: Iterable[Label],
        rewards: Any,
        contexts: Any = None,
        *,
        arm_context: Any = None,
        counts: Any = None,
    ) -> None:
        """Learn from many outcomes, all or none. A row with a count stands for that many."""
        self._now = self._now.serving()
        indices = self._now.setup.arms.indices(arms, in_rows=True)
        given = {"reward": rewards, "context": contexts, "arm_context": arm_context}
        now, data = reading.rows(self._now, len(indices), **given)
        if len(indices):
            self._now = learning.many(now, indices, data, inputs.as_counts(counts, len(indices)))

    @_locked
    def add_arm(self, label: Label, /, **params: Any) -> None:
        """Add an arm, with its entries of `arm_params`, or bring back one that was removed."""
        self._now = roster.add(self._now, label, params)

    @_locked
    def remove_arm(self, label: Label) -> None:
        """Stop serving an arm. Its rows are kept, and late rewards for it are still learnt."""
        self._now = roster.remove(self._now, label)

    @_locked
    def draw(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        size: int = 1,
        seed: int | None = None,
    ) -> np.ndarray:
        """Successive draws of the arms' values, made as `select` makes them: an array (size, arms).

        Like every look, it changes no later decision, and repeats itself only given a `seed`.
        """
        size = _options.whole_number("size", size)
        now, request = reading.request(self._now, context, arm_context)
        values = looking.value_draws(now.setup.arms, now.running, now.look(seed), request, size)
        self._now = now
        return values

    @_locked
    def probabilities(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        draws: int = DRAWS,
        seed: int | None = None,
    ) -> dict[Label, float]:
        """Each candidate's chance that `select` returns it, estimated from `draws` decisions."""
        draws, arms = _options.whole_number("draws", draws), self._now.setup.arms
        candidates = arms.candidates(among)
        now, request = reading.request(self._now, context, arm_context, candidates)
        chances = choosing.probabilities(
            now, now.look(seed), inputs.one_row(request), arms.mask(candidates), draws
        )
        self._now = now
        return dict(zip(arms.at(candidates), chances[candidates].tolist(), strict=True))

    @_locked
    def summary(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        draws: int = DRAWS,
        seed: int | None = None,
    ) -> "pandas.DataFrame":
        """By arm: `pulls`; the value's `mean`, `lower` and `upper`; `p_best`; `expected_loss`.

        The interval has equal tails. The loss is the arm's mean shortfall from the best.
        """
        from ppl_bandits.agent import summary

        if not isinstance(level, Real) or not 0 < float(level) < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
        draws = _options.whole_number("draws", draws)
        values = self.draw(context, arm_context=arm_context, size=draws, seed=seed)
        pulls = np.asarray(self._now.running.history.pulls)[self._now.setup.arms.present]
        return summary.table(self.arms, pulls, values, level)

    def plot(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        level: float = LEVEL,
        seed: int | None = None,
    ) -> "Figure":
        """A new matplotlib figure of the arms' values and their chances of being best."""
        from ppl_bandits.agent import summary

        table = self.summary(context, arm_context=arm_context, level=level, seed=seed)
        return summary.plot(table, level)

    @_locked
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
    ) -> verdict.Verdict:
        """The arm that looks best, and whether the evidence is enough to stop and name it.

        It may be asked after every observation, whatever policy gathered them.

        Parameters
        ----------
        delta, epsilon
            The chance allowed of ever stopping on an arm that is over `epsilon` from the best.
        threshold
            "auto" is a proven one where there is a proof, "proven" refuses otherwise, and
            "heuristic" is the papers' experimental one.
        rule
            "chernoff" or "bayesian".
        norm_bound
            A bound on the length of `LinearArms`' weights, which their proven threshold needs.
        """
        now, request = reading.request(self._now, context, arm_context)
        arms = now.setup.arms
        found = verdict.best_arm(
            now.running,
            arms.labels,
            arms.present,
            partial(looking.value_draws, arms, now.running, now.look(seed), request),
            delta=delta,
            epsilon=epsilon,
            threshold=threshold,
            rule=rule,
            norm_bound=norm_bound,
        )
        self._now = now
        return found

    @_locked
    def posterior(
        self, draws: int = 1000, chains: int = 4, *, seed: int | None = None
    ) -> "xarray.DataTree":
        """Draws of the model's parameters for ArviZ, with the arms' labels as coordinates."""
        draws = _options.whole_number("draws", draws)
        chains = _options.whole_number("chains", chains)
        return looking.posterior_tree(*self._snapshot(), self._now.look(seed), draws, chains)

    @_locked
    def save(self, path: str | PathLike[str]) -> None:
        """Write the agent to one file. Whatever goes wrong, a file already there stays whole."""
        saving.save(self._now, Path(path))

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: Callable[..., Any] | None = None,
        *,
        sampler: Any = None,
        policy: Any = None,
        seed: int | None = None,
        refit: bool = False,
    ) -> Self:
        """A saved agent, which carries on as though it had never stopped. The file runs no code.

        Parameters
        ----------
        model, sampler, policy
            Needed where they were your own. Another sampler or policy starts afresh on the rows.
        seed
            Gives a replica its own random numbers.
        refit
            Learn the saved rows under `model`, even though it is not the model that was saved.
        """
        agent = cls.__new__(cls)
        agent.__setstate__(loading.load(Path(path), model, sampler, policy, seed, refit))
        return agent

    @_locked
    def _snapshot(self, seen: dict[str, Tree] | None = None) -> tuple[Setup, Bandit]:
        """The present arms' bandit, which later calls leave alone. `seen` may settle its shapes."""
        if self._now.held is not None:
            self._now = self._now.ready({})
        now = self._now if seen is None else self._now.ready(seen)
        return roster.present_only(now.setup, now.running.detached())


def require_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise TypeError(f"Expected a pb.Agent, as in pb.Agent(model, arms), not {agent!r}.")
