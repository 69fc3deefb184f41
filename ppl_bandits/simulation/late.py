"""A run in a world whose rewards come late. A real agent plays it, by its public methods."""

from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.agent import access, by_id, maturing
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.bandit import Bandit
from ppl_bandits.errors import InputError, SamplerError
from ppl_bandits.simulation.side_by_side import Runs, Start, stacked_states


class LateRun(Runs):
    """A chunk of one run."""

    def __init__(self, start: Start, chunk: range) -> None:
        super().__init__(start, chunk)
        now = self._now
        bandit = now.running._replace(chooser=start.bandit.chooser)
        example = {"reward": each(lambda x: np.ones((1, *x.shape), x.dtype), now.stored["reward"])}
        now = now._replace(bandit=bandit, example=example, warned=now.warned[0], is_quiet=True)
        if start.test_arms:
            now = now._replace(setup=replace(now.setup, require=None))
        self._agent, self._pulls = access.agent_of(now.with_no_young()), bandit.history.pulls.copy()
        self._rng = now.streams.read_only.generator()
        self._coming: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._met = np.zeros_like(self._now.warned)

    @property
    def now(self) -> Experiment:
        """What a verdict would read, in the form of a simulation's runs."""
        return self._as_runs(maturing.for_verdicts(access.experiment_of(self._agent)))

    @property
    def recommending(self) -> Experiment:
        return self._as_runs(maturing.for_decisions(access.experiment_of(self._agent)))

    def _as_runs(self, now: Experiment) -> Experiment:
        chooser = now.running.chooser
        chooser = chooser._replace(state=stacked_states(chooser.state, 1))
        return now.with_bandit(now.running._replace(chooser=chooser))

    @property
    def pulls(self) -> np.ndarray:
        return self._pulls[None].copy()

    @property
    def faults(self) -> np.ndarray:
        return self._met | access.experiment_of(self._agent).warned

    @property
    def changes(self) -> np.ndarray:
        return np.array([access.experiment_of(self._agent).n_changes])

    def record(self, place: int, faults: np.ndarray) -> None:
        self._met = self._met | faults
        self.stop_on_fault(self._met)

    def bandit_of(self, place: int) -> Bandit:
        return maturing.for_verdicts(access.experiment_of(self._agent)).running

    def last_bandit_of(self, place: int) -> Bandit:
        return maturing.for_decisions(access.experiment_of(self._agent)).running

    def _served(self, request: Tree, rewards: Tree) -> np.ndarray:
        try:
            return self._played(each(itemgetter(0), request), rewards)
        except (InputError, SamplerError) as error:
            where = f"In run {self._chunk[0]}, round {self.played}"
            kind = SamplerError if isinstance(error, SamplerError) else InputError
            raise kind(f"{where}: {error}") from error

    def _played(self, request: Tree, rewards: Tree) -> np.ndarray:
        agent, start, t = self._agent, self._start, self.played
        among = None
        if self.allowed is not None:
            among = start.setup.arms.at(places := self.allowed[0].nonzero()[0])
            if "arm_context" in request:
                request["arm_context"] = each(itemgetter(places), request["arm_context"])
        arm = start.setup.arms.index(access.decided(agent, request, among, t, t).arm)
        self._pulls[arm] += 1
        reward = jax.tree.map(lambda x: x[0, arm].tolist(), rewards)
        assert start.delays is not None
        delay = int(self._rng.geometric(1 / start.delays[arm]))
        timeout, default, *_ = start.setup.terms
        is_in_time = timeout is None or delay <= timeout
        if is_in_time and (default is None or not by_id.is_default(reward, default)):
            self._coming[t + delay].append((t, reward))
        for id, reward in self._coming.pop(t + 1, ()):
            agent.report(id, reward, now=t + 1)
        agent.expire(t + 1)
        return np.array([arm])


def runs_of(start: Start, chunk: range) -> Runs:
    return (Runs if start.delays is None else LateRun)(start, chunk)
