"""Learning from outcomes, and forgetting them."""

from collections.abc import Iterable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from ppl_bandits._utils import _progress
from ppl_bandits._utils._forks import refuse_if_forked
from ppl_bandits.agent import maturing, outcomes, precision, updates
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.state import AgentState
from ppl_bandits.data import arrays
from ppl_bandits.data.arms import Label, as_list
from ppl_bandits.errors import InputError
from ppl_bandits.forgetting import watching
from ppl_bandits.storage.events import DECAY, Event

if TYPE_CHECKING:
    import pandas


class LearningMethods(AgentState):
    def update(
        self,
        arm: Label,
        reward: Any,
        context: Any = None,
        *,
        arm_context: Any = None,
        position: int | None = None,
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
        position
            Its place in a slate, from 0, if the model takes that. By default it is 0.
        weight
            The power of this row's likelihood, which may be any positive number.

        Raises
        ------
        ValueError
            If the data do not suit the model. Nothing is learnt then.
        """
        refuse_if_forked()
        given = {"reward": reward, "context": context, "arm_context": arm_context}
        if position is not None:
            given["position"] = position
        if self._ledger.is_stored:
            self._know_arms(as_list([arm]))
            return self._store(partial(outcomes.row_event, arm=arm, given=given, weight=weight))
        with self._learning:
            now = self._now
            index, weight = now.setup.arms.index(arm), arrays.as_weight(weight)
            if now.young is None:
                after = precision.attempt(updates.with_outcome, now, index, given, weight)
                return self._commit(now, after)
            change = partial(updates.with_outcome, arm=index, given=given, weight=weight)
            self._teach(partial(maturing.taught, change=change))

    def update_batch(
        self,
        arms: Iterable[Label],
        rewards: Any,
        contexts: Any = None,
        *,
        arm_context: Any = None,
        positions: Any = None,
        counts: Any = None,
        weights: Any = None,
    ) -> None:
        """Learn from many outcomes. If any row is bad, none is learnt.

        Parameters
        ----------
        arms, rewards, contexts, arm_context, positions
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
        if positions is not None:
            given["position"] = positions
        # They may be read twice.
        arms = arms if getattr(arms, "shape", ()) else as_list(arms)

        def change(now: Experiment) -> Experiment:
            indices = now.setup.arms.indices(arms, in_rows=True)
            return updates.with_outcomes(now, indices, given, counts, weights)

        with _progress.showing("Learning rows"):
            if not self._ledger.is_stored:
                return self._teach(partial(maturing.taught, change=change))
            self._know_arms(labels := as_list(arms))
            self._store(lambda now: outcomes.rows_event(now, labels, given, counts, weights))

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
        if self._ledger.is_stored:
            return self._store(lambda _: Event(DECAY, float(factor)))
        self._teach(partial(maturing.decayed, factor=float(factor)))

    def changes(self) -> "pandas.DataFrame":
        """The latest 1,000 changes that `forget="auto"` has found.

        Returns
        -------
        pandas.DataFrame
            The `arm` that changed, or None for a joint model as a whole; the number of the first
            `observation` after the change, as estimated; and that at which it was `noticed`.
        """
        return watching.table(self._now.changes)
