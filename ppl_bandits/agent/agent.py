"""A bandit that is used one call at a time."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from numbers import Real
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppl_bandits._utils import _options, _progress
from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import (
    arm_changes,
    best_arm,
    by_id,
    decisions,
    fading,
    posterior,
    propensities,
    reading,
    updates,
    warming,
    watching,
)
from ppl_bandits.agent.best_arm import Verdict
from ppl_bandits.agent.decision_log import Decision, DecisionLog, Entry
from ppl_bandits.agent.decisions import Decided, Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import loading, saving
from ppl_bandits.agent.setup import Bandit, Setup, configure
from ppl_bandits.data import arrays
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.data.categories import read as read_categories
from ppl_bandits.errors import InputError, InputTypeError

if TYPE_CHECKING:
    import pandas
    import xarray
    from matplotlib.figure import Figure

DRAWS = 4096
LEVEL = 0.95

type Time = float | datetime | None


class Agent:
    """A bandit built from a NumPyro model of the reward.

    By default it does Thompson sampling (Thompson 1933) from a weighted pool of Langevin chains.
    Threads may share an agent. A decision reads the latest finished update, and does not wait for
    another thread's update, read-only method or save.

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
    forget
        For a world that changes: "auto", or a rule from `pb.forgetting`.
    categories
        The columns of the contexts that hold text. Each has a list of its levels, or a number that
        gives room for levels as they come. The model gets integer codes, and their numbers in its
        argument `levels`. A last level stands for every other value and for missing ones.
    require
        The name of a boolean deterministic site. Each decision is among the arms for which it
        holds under that decision's draw.
    timeout
        The seconds for which a decision from `decide` waits for its reward.
    default_reward
        What is learnt from a decision that times out. If it is None, nothing is.
    max_waiting, max_log
        The most decisions that may wait for a reward, and that `log` keeps. Past either number,
        the oldest goes first.
    seed
        Makes every decision repeatable.

    Examples
    --------
    >>> def clicks(reward):
    ...     rate = numpyro.sample("rate", dist.Beta(1, 1))
    ...     numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
    >>> agent = pb.Agent(clicks, ["red", "blue"], seed=0)
    >>> arm = agent.select()
    >>> agent.update(arm, 1)
    >>> agent
    <Agent with 2 arms and 1 observations>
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
        forget: Any = None,
        categories: Mapping[str, Any] | None = None,
        require: str | None = None,
        timeout: float | timedelta | None = None,
        default_reward: Any = None,
        max_waiting: int = 1_000_000,
        max_log: int = 1_000_000,
        seed: int | None = None,
    ) -> None:
        levels = read_categories(categories)
        terms = by_id.read_terms(timeout, default_reward, max_waiting, max_log)
        options = {"forget": forget, "categories": levels, "require": require}
        setup = configure(model, Arms(arms), arm_params, sampler, policy, floor, **options)
        self.__setstate__(Experiment.start(setup, example or {}, seed, levels, terms))

    def __setstate__(self, now: Experiment) -> None:
        # Decisions take turns under the first lock, and changes under the second. A change takes
        # the first too, but only to put its finished result in place.
        self._now, self._acting, self._learning = now, threading.RLock(), threading.RLock()

    def __getstate__(self) -> Experiment:
        """What `copy` takes: nothing that a later call changes in place."""
        now, *entries = self._frozen()
        now = now._replace(decisions=DecisionLog(now.decisions.terms, *entries))
        if now.bandit is None:
            return now
        return now.with_bandit(now.bandit._replace(history=now.bandit.history.copy()))

    def __repr__(self) -> str:
        total = self._now.bandit.history.total if self._now.bandit else 0
        return f"<Agent with {len(self.arms)} arms and {total} observations>"

    @property
    def arms(self) -> list[Label]:
        """The labels of the arms that can be chosen, in the order that `draw` uses."""
        arms = self._now.setup.arms
        return arms.at(arms.present)

    def select(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        """Choose an arm for one request.

        Parameters
        ----------
        context
            What is known of the request, if the model takes it: a number, an array, a dict, or a
            row of a frame.
        arm_context
            The candidates' features, if the model takes them, with an entry for each.
        among
            The labels of the candidates. By default they are all the arms.
        return_probability
            Whether to return the arm's propensity too, which is the chance that it had.

        Returns
        -------
        label or tuple
            The arm's label, or the label and its propensity.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b", "c"], sampler="exact")
        >>> arm, chance = agent.select(among=["a", "b"], return_probability=True)
        >>> round(chance, 2)
        0.5
        """
        refuse_if_forked()
        with self._acting:
            arms = self._now.setup.arms
            candidates = arms.candidates(among)
            now, request = reading.request(self._now, context, arm_context, candidates)
            after, bandit, arm = decisions.decide_one(now, request, candidates)
            result: Any = arms.labels[arm]
            if return_probability:
                decided = Decided(after, Requests(request, {}, 1), np.array([arm]), bandit)
                result = result, propensities.of_served(decided, candidates)[0]
            self._now = after
        return result

    def select_batch(
        self,
        contexts: Any = None,
        *,
        size: int | None = None,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        """Choose arms for many requests, each from a fresh draw.

        Parameters
        ----------
        contexts
            One for each decision: an array, a dict of columns, a list of dicts, or a frame.
        size
            The number of decisions, if there are no contexts.
        arm_context
            As for `select`, or one such entry for each decision.
        among, return_probability
            As for `select`.

        Returns
        -------
        list or tuple
            The labels, or the labels and an array of their propensities.
        """
        refuse_if_forked()
        served: list[Label] = []
        chances: list[float] = []
        with self._acting:
            arms = self._now.setup.arms
            candidates = arms.candidates(among)
            now, requests = reading.requests(self._now, contexts, arm_context, size, candidates)
            if requests.size:
                for block in decisions.blocks(now, requests):
                    decided = decisions.decide(now, block, candidates)
                    now = decided.after
                    served += arms.at(decided.arms)
                    if return_probability:
                        chances += propensities.of_served(decided, candidates)
                self._now = now
        return (served, np.array(chances)) if return_probability else served

    def rank(
        self,
        context: Any = None,
        *,
        k: int | None = None,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        """Choose a slate: the candidates in the order of their values under one draw.

        The policy and the floor play no part. Candidates that fail the agent's requirement are
        left out.

        Parameters
        ----------
        context, arm_context, among
            As for `select`.
        k
            The length of the slate. By default it has every candidate.
        return_probability
            Whether to return each arm's chance of standing at its position too. These are counted
            over 4,096 further draws, so their standard error is at most 0.008.

        Returns
        -------
        list or tuple
            The labels, best first, or the labels and an array of those chances.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b", "c"], sampler="exact")
        >>> agent.update_batch(["a", "b", "c"], [0, 1, 0], counts=[99, 99, 1])
        >>> agent.rank(k=1)
        ['b']
        """
        refuse_if_forked()
        k = k if k is None else _options.whole_number("k", k)
        with self._acting:
            candidates = self._now.setup.arms.candidates(among)
            now, request = reading.request(self._now, context, arm_context, candidates)
            now, order = decisions.rank(now, request, candidates)
            result: Any = now.setup.arms.at(order[:k])
            if return_probability:
                result = result, propensities.of_slate(now, request, candidates, order[:k])
            self._now = now
        return result

    def update(
        self,
        arm: Label,
        reward: Any,
        context: Any = None,
        *,
        arm_context: Any = None,
        weight: float = 1.0,
    ) -> None:
        """Learn from one outcome. It may come late, or from a decision that was made elsewhere.

        Parameters
        ----------
        arm
            The label of the arm that was served.
        reward
            Its outcome, as the model's argument `reward` takes one: a number, an array or a dict.
        context
            That of the request.
        arm_context
            The features of this arm alone.
        weight
            The power of this row's likelihood, which may be any positive number.

        Raises
        ------
        ValueError
            If the data do not suit the model. Nothing is learnt then.
        """
        refuse_if_forked()
        given = {"reward": reward, "context": context, "arm_context": arm_context}
        with self._learning:
            now = self._now
            index, weight = now.setup.arms.index(arm), arrays.as_weight(weight)
            self._commit(now, updates.with_outcome(now, index, given, weight))

    def update_batch(
        self,
        arms: Iterable[Label],
        rewards: Any,
        contexts: Any = None,
        *,
        arm_context: Any = None,
        counts: Any = None,
        weights: Any = None,
    ) -> None:
        """Learn from many outcomes. If any row is bad, none is learnt.

        Parameters
        ----------
        arms, rewards, contexts, arm_context
            As for `update`, with an entry for each row. Columns may come as frames or dicts.
        counts
            For each row, the number of identical observations that it stands for. An agent that
            forgets takes a batch with counts as totals over one stretch of time.
        weights
            For each row, the power of each of its observations' likelihoods.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), ["a", "b"], sampler="exact")
        >>> agent.update_batch(["a", "a", "b", "b"], [1, 0, 1, 0], counts=[18, 982, 45, 955])
        >>> agent.summary()["mean"].round(2).to_dict()
        {'a': 0.02, 'b': 0.05}
        """
        refuse_if_forked()
        given = {"reward": rewards, "context": contexts, "arm_context": arm_context}
        with self._learning, _progress.showing("Learning rows"):
            now = self._now
            indices = now.setup.arms.indices(arms, in_rows=True)
            self._commit(now, updates.with_outcomes(now, indices, given, counts, weights))

    def decay(self, factor: float) -> None:
        """Multiply the weight of every row so far, to forget by the clock.

        Rows whose weight falls under a millionth are dropped.

        Parameters
        ----------
        factor
            Above 0, and at most 1. Calling `decay(0.9)` each night gives a half-life of a week.
        """
        refuse_if_forked()
        if isinstance(factor, bool) or not isinstance(factor, Real) or not 0 < factor <= 1:
            raise InputError(f"factor must be above 0 and at most 1, not {factor!r}.")
        with self._learning, np.errstate(all="ignore"):
            if (now := self._now).size:
                self._commit(now, fading.decayed(now.ready({}), float(factor)))

    def _commit(self, before: Experiment, after: Experiment, settled: Iterable[Entry] = ()) -> None:
        with self._acting:
            self._now = after if self._now is before else after.merged(before, self._now)
            if settled:
                after.decisions.settle(settled)
        if after.n_changes != before.n_changes:
            watching.warn(before, after)

    def decide(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        id: str | int | None = None,
        now: Time = None,
    ) -> Decision:
        """Choose an arm as `select` does, and remember the decision until its reward is reported.

        Parameters
        ----------
        context, arm_context, among
            As for `select`.
        id
            Text or an integer that no waiting or logged decision has. By default it is random.
        now
            The time, as a `datetime` or in seconds. By default it is `time.time()`.

        Returns
        -------
        Decision
            Its `id`, its `arm`, and the `probability` that this arm had.

        Examples
        --------
        >>> agent = pb.Agent(pb.families.Bernoulli(), 2, timeout=600, default_reward=0)
        >>> first, second = agent.decide(now=0), agent.decide(now=5)
        >>> agent.report(second.id, 1, now=30)
        True
        >>> agent.expire(now=700)
        1
        >>> agent.log()["reward"].tolist()
        [0, 1]
        """
        id = by_id.new_id() if id is None else by_id.checked_id(id)
        with self._acting:
            time, log, arms = by_id.seconds(now), self._now.decisions, self._now.setup.arms
            if log.find(id):
                raise InputError(f"There is already a decision with the id {id!r:.200}.")
            among = None if among is None else arms.at(arms.candidates(among))
            offer = {"arm_context": arm_context, "among": among}
            arm, chance = self.select(context, **offer, return_probability=True)
            request = by_id.request_text(self._now, context, arm_context, among)
            entry = Entry(id, log.count, time, arm, float(chance), request)
            if not log.count:
                by_id.check_default(self._now, entry)
            log.open(entry)
            is_crowded = bool(log.crowded_out())
        if is_crowded and self._expire(DecisionLog.crowded_out):
            warnings.warn(
                "Too many decisions are waiting for a reward, so the oldest expire early. "
                "Call expire() now and then, or raise max_waiting.",
                stacklevel=2,
            )
        return Decision(id, arm, entry.probability)

    def report(self, id: str | int, reward: Any, *, now: Time = None) -> bool:
        """Learn the outcome of a decision from `decide`. No decision is ever counted twice.

        Parameters
        ----------
        id
            The decision's.
        reward
            As for `update`. If it is bad, the decision goes on waiting.
        now
            As for `decide`.

        Returns
        -------
        bool
            Whether the reward was learnt. It is not if the decision was already settled, nor if it
            comes after the timeout. The decision then expires, as under `expire`.

        Raises
        ------
        ValueError
            If no waiting or logged decision has this id.
        """
        refuse_if_forked()
        id, time = by_id.checked_id(id), by_id.seconds(now)
        with self._learning:
            with self._acting:
                before, entry = self._now, self._now.decisions.find(id)
            if entry is None:
                raise InputError(
                    f"No decision has the id {id!r:.200}. It may have been made after the last "
                    "save before a restart, or have left the log."
                )
            if entry.status != "waiting":
                return False
            if is_late := before.decisions.is_late(entry, time):
                self._commit(before, *by_id.expired(before, [entry]))
            else:
                self._commit(before, *by_id.reported(before, entry, reward))
        return not is_late

    def expire(self, now: Time = None) -> int:
        """Settle the decisions that have waited longer than `timeout`, with `default_reward`.

        Parameters
        ----------
        now
            As for `decide`.

        Returns
        -------
        int
            How many expired. With no timeout, none does.
        """
        refuse_if_forked()
        return self._expire(partial(DecisionLog.overdue, time=by_id.seconds(now)))

    def _expire(self, chosen: Callable[[DecisionLog], list[Entry]]) -> int:
        with self._learning:
            with self._acting:
                before, entries = self._now, chosen(self._now.decisions)
            self._commit(before, *by_id.expired(before, entries))
        return len(entries)

    def log(self) -> "pandas.DataFrame":
        """The settled decisions from `decide`, in the order in which they were made.

        `pb.evaluate` and `pb.replay` read it as it is.

        Returns
        -------
        pandas.DataFrame
            The columns are `id`, `time` (in seconds), `arm`, `probability`, `reward`, `status`
            ("reported" or "expired"), and the context's own, or `context_0`, `context_1` and so on
            for a vector. A reward that is a dict has a column `reward.KEY` for each key. `among`
            and `arm_context` follow if any decision had them.
        """
        with self._acting:
            columns, entries = self._now.columns, self._now.decisions.settled
        return by_id.table(entries, columns)

    def changes(self) -> "pandas.DataFrame":
        """The latest 1,000 changes that `forget="auto"` has found.

        Returns
        -------
        pandas.DataFrame
            The `arm` that changed, or None for a joint model as a whole; the number of the first
            `observation` after the change, as estimated; and that at which it was `noticed`.
        """
        return watching.table(self._now.changes)

    def add_arm(self, label: Label, /, **params: Any) -> None:
        """Add an arm, or bring back one that was removed with all that it had learnt.

        Parameters
        ----------
        label
            A string or an integer.
        **params
            The new arm's entry of each of `arm_params`.
        """
        self._change(partial(arm_changes.add, label=label, params=params))

    def remove_arm(self, label: Label) -> None:
        """Stop serving an arm. Its rows are kept, and late rewards for it are still learnt.

        Parameters
        ----------
        label
            That of any arm but the last one left.
        """
        self._change(partial(arm_changes.remove, label=label))

    def _change(self, change: Callable[[Experiment], Experiment]) -> None:
        refuse_if_forked()
        with self._learning:
            after = change(self._now)
            with self._acting:
                self._now = after

    def warm_up(self, context: Any = None, *, arm_context: Any = None) -> None:
        """Compile now all that `select`, `update` and `summary` need. No decision is changed.

        Under the default sampler and `"exact"`, with Thompson sampling, nothing compiles after
        this as rows arrive or independent arms are added.

        Parameters
        ----------
        context, arm_context
            One request, as for `select`, to show their shapes. An agent that knows those already,
            from its `example`, its data or a saved file, needs none.
        """
        now = self._now
        if context is None and arm_context is None and now.bandit is not None:
            now, request = self._read(lambda now: (now.ready({}), now.blank_request()))
        else:
            now, request = self._read(
                partial(reading.request, context=context, arm_context=arm_context)
            )
        warming.warm_up(now.with_own_streams(), request)

    def _frozen(self) -> tuple[Experiment, list[Entry], list[Entry]]:
        """A snapshot, with its waiting and its settled decisions."""
        refuse_if_forked()
        with self._acting:
            now = self._now
            return now.with_own_streams(), now.decisions.waiting, now.decisions.settled

    def _read[T](self, read: Callable[[Experiment], tuple[Experiment, T]]) -> tuple[Experiment, T]:
        """What a read-only method needs. Shapes that it settles are kept, as they are costly."""
        refuse_if_forked()
        before = self._now
        now, found = read(before)
        if now is not before:
            with self._acting:
                self._now = now if self._now is before else self._now
        return fading.up_to_date(now), found

    def _asked(
        self, context: Any, arm_context: Any, seed: int | None, among: Iterable[Label] | None = None
    ) -> tuple[Experiment, Tree, np.ndarray, np.random.Generator]:
        """A snapshot, a request, the candidates, and random numbers that no decision uses."""

        def read(now: Experiment) -> tuple[Experiment, Any]:
            candidates = now.setup.arms.candidates(among)
            now, request = reading.request(now, context, arm_context, candidates)
            return now, (request, candidates)

        now, (request, candidates) = self._read(read)
        return now, request, candidates, now.streams.for_reading(seed).generator()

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
        now, request, candidates, rng = self._asked(context, arm_context, seed, among)
        chances = propensities.of_candidates(now, rng, request, candidates, draws)
        return dict(zip(now.setup.arms.at(candidates), chances.tolist(), strict=True))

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
        """
        from ppl_bandits.agent import summary

        level, draws = _options.share("level", level), _options.whole_number("draws", draws)
        now, request, present, rng = self._asked(context, arm_context, seed)
        arms, bandit, require = now.setup.arms, now.running, now.setup.require
        found = posterior.qualified_draws(arms, bandit, rng, request, draws, present, require)
        values, qualified = (x if x is None else x[:, present] for x in found)
        pulls = bandit.history.pulls[present]
        return summary.table(arms.at(present), pulls, values, level, qualified)  # type: ignore[arg-type]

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
        of Garivier and Kaufmann (2016) and Shang et al. (2020).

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
        now, request, present, rng = self._asked(context, arm_context, seed)
        arms, bandit = now.setup.arms, now.running
        if now.setup.require is not None:
            raise InputError(
                "No stopping rule allows for a requirement. summary() gives each arm's chance of "
                "meeting it, and of being the best that does."
            )
        return best_arm.judge(
            bandit,
            arms,
            partial(posterior.value_draws, arms, bandit, rng, request, watched=present),
            partial(posterior.paired_draws, bandit, rng, request),
            delta=delta,
            epsilon=epsilon,
            threshold=threshold,
            rule=rule,
            norm_bound=norm_bound,
        )

    def posterior(
        self, draws: int = 1000, chains: int = 4, *, seed: int | None = None
    ) -> "xarray.DataTree":
        """Draw the model's parameters from the posterior, for ArviZ.

        Parameters
        ----------
        draws, chains
            The length and number of the chains. They all start from the agent's own state, so
            their R-hat shows slow mixing, but not a mode that the agent has never found.
        seed
            Makes the result repeatable.

        Returns
        -------
        xarray.DataTree
            The latent sites, and the deterministic ones that read no data. The arms' labels and
            the categories' levels are coordinates.
        """
        draws = _options.whole_number("draws", draws)
        chains = _options.whole_number("chains", chains)
        now, _ = self._read(lambda now: (now if now.bandit is None else now.ready({}), None))
        present, rng = (
            arm_changes.present_only(now.setup, now.running),
            now.streams.for_reading(seed).generator(),
        )
        with _progress.showing("Drawing from the posterior"):
            return posterior.posterior_tree(
                *present, rng, draws, chains, now.categories, now.columns
            )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the agent to one file, with its waiting decisions and its log.

        Parameters
        ----------
        path
            Where to write. Whatever goes wrong, a file that is already there stays whole.
        """
        saving.save(*self._frozen(), Path(path))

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
        """Read a saved agent, which carries on as though it had never stopped.

        Loading runs no code from the file.

        Parameters
        ----------
        path
            A file from `save`, of this release or any earlier one.
        model
            The NumPyro function. A member of `pb.families` need not be passed.
        sampler, policy
            Needed where they were your own. Another sampler or policy starts afresh on the rows.
        seed
            Gives a replica its own random numbers.
        refit
            Learn the saved rows under `model`, even though it is not the model that was saved.

        Returns
        -------
        Agent
        """
        agent = cls.__new__(cls)
        agent.__setstate__(loading.load(Path(path), model, sampler, policy, seed, refit))
        return agent


# The package's own access to an agent, which is not part of the public interface.


def experiment_of(agent: Agent) -> Experiment:
    return agent._now


def read_only[T](
    agent: Agent, read: Callable[[Experiment], tuple[Experiment, T]]
) -> tuple[Experiment, T]:
    return agent._read(read)


def read_only_stream(agent: Agent, seed: int | None) -> Stream:
    return agent._now.streams.for_reading(seed)


def snapshot(agent: Agent, seen: dict[str, Tree] | None = None) -> tuple[Setup, Bandit]:
    """The present arms' bandit, which later calls leave alone. `seen` may settle its shapes."""

    def read(now: Experiment) -> tuple[Experiment, None]:
        return (now if now.bandit is None and seen is None else now.ready(seen or {})), None

    now, _ = agent._read(read)
    return arm_changes.present_only(*arm_changes.without_room(now))


def snapshot_at(agent: Agent, context: Any, arm_context: Any) -> tuple[Setup, Bandit, Tree]:
    """The same, and a request with an `arm_context` for each of the present arms."""
    now, request = agent._read(partial(reading.request, context=context, arm_context=arm_context))
    if "arm_context" in request:
        request["arm_context"] = each(itemgetter(now.setup.arms.present), request["arm_context"])
    return *arm_changes.present_only(*arm_changes.without_room(now)), request


def require_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise InputTypeError(f"Expected a pb.Agent, as in pb.Agent(model, arms), not {agent!r}.")
