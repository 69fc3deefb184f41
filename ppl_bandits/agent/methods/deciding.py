"""Choosing arms."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import decisions, precision, propensities, reading, slates, warming
from ppl_bandits.agent.drawing import Requests
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import AgentState, read_only
from ppl_bandits.data.arms import Label
from ppl_bandits.smc.deferral import deciding


class DecidingMethods(AgentState):
    @deciding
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
            given = context, arm_context, self._now.setup.arms.candidates(among), return_probability
            self._now, result = precision.attempt(_selected, self._now, *given)
        return result

    @deciding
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
        with self._acting:
            candidates = self._now.setup.arms.candidates(among)
            given = contexts, arm_context, size, candidates, return_probability
            self._now, served, chances = precision.attempt(_selected_batch, self._now, *given)
        return (served, np.array(chances)) if return_probability else served

    @deciding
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
            Whether to return each arm's chance of standing at its position too.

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
        return self._slate(k, False, context, arm_context, among, return_probability)

    def _slate(
        self,
        k: int | None,
        explores: bool,
        context: Any = None,
        arm_context: Any = None,
        among: Iterable[Label] | None = None,
        return_probability: bool = False,
    ) -> Any:
        k = k if k is None else _options.whole_number("k", k)
        with self._acting:
            candidates = self._now.setup.arms.candidates(among)
            given = context, arm_context, k, candidates, return_probability, explores
            self._now, result = precision.attempt(_ranked, self._now, *given)
        return result

    @read_only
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


def _selected(
    now: Experiment, context: Any, arm_context: Any, candidates: np.ndarray, wants_chance: bool
) -> tuple[Experiment, Any]:
    now, request = reading.request(now, context, arm_context, candidates)
    decided = decisions.decide(now, Requests(request, {}, 1), candidates)
    label = now.setup.arms.labels[decided.arms.item()]
    if not wants_chance:
        return decided.after, label
    return decided.after, (label, propensities.of_served(decided, candidates)[0])


def _selected_batch(
    before: Experiment,
    contexts: Any,
    arm_context: Any,
    size: int | None,
    candidates: np.ndarray,
    wants_chances: bool,
) -> tuple[Experiment, list[Label], list[float]]:
    served: list[Label] = []
    chances: list[float] = []
    now, requests = reading.requests(before, contexts, arm_context, size, candidates)
    if not requests.size:
        return before, served, chances
    for block in decisions.blocks(now, requests):
        decided = decisions.decide(now, block, candidates)
        now = decided.after
        served += now.setup.arms.at(decided.arms)
        if wants_chances:
            chances += propensities.of_served(decided, candidates)
    return now, served, chances


def _ranked(
    now: Experiment,
    context: Any,
    arm_context: Any,
    k: int | None,
    candidates: np.ndarray,
    wants_chances: bool,
    explores: bool,
) -> tuple[Experiment, Any]:
    now, request = reading.request(now, context, arm_context, candidates)
    slate = slates.choose(now, request, candidates, k, wants_chances, explores)
    labels = now.setup.arms.at(slate.arms)
    return slate.after, ((labels, slate.propensities) if wants_chances else labels)
