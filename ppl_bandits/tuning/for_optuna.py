"""D-TTTS as an Optuna sampler."""

import math
import secrets
import threading
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError
from ppl_bandits.tuning import guide, result
from ppl_bandits.tuning.optuna_trials import Outcome, allows, outcomes
from ppl_bandits.tuning.search import Next, generator
from ppl_bandits.tuning.top_two import DTTTS
from ppl_bandits.tuning.trial_log import TrialLog


class OptunaSampler(optuna.samplers.BaseSampler):
    """Makes each trial repeat a promising configuration, or try a new one.

    Use `recommend(study)` for the answer: `study.best_trial` is only the luckiest evaluation.

    Parameters
    ----------
    budget
        The number of trials that the study will have, from which the cap on configurations is set.
    method
        A `DTTTS` with other options.
    seed
        Makes the sampler's choices repeatable.
    """

    def __init__(
        self, budget: int, *, method: DTTTS | None = None, seed: int | None = None
    ) -> None:
        if not isinstance(method, DTTTS | None):
            raise InputError(f"An Optuna study can be run only by DTTTS, not by {method!r}.")
        self._budget, self._method = _options.whole_number("budget", budget), method or DTTTS()
        self._seed = (
            secrets.randbits(32) if seed is None else _options.whole_number("seed", seed, 0)
        )
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._search: Any = None
        self._learnt: list[Outcome] = []
        self._spaces: dict[int, dict[str, BaseDistribution]] = {}
        self._planned: dict[int, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # All the rest is read back from the study.
        return {name: vars(self)[name] for name in ("_budget", "_method", "_seed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _catch_up(self, study: optuna.Study) -> None:
        """Learn the finished trials, whichever process or sampler ran them."""
        _refuse_several_objectives(study)
        sign = 1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else -1
        found = outcomes(study.get_trials(deepcopy=False), sign)
        # Another study, a changed space or a broken constraint changes what old trials say.
        is_continued = found[: len(self._learnt)] == self._learnt
        if self._search is None or self._search.trial_log.sign != sign or not is_continued:
            self._search = self._method._begin(TrialLog(sign), self._budget, 0, self._seed)
            self._learnt = []
        trial_log = self._search.trial_log
        for outcome in found[len(self._learnt) :]:
            self._planned.pop(outcome.number, None)
            number = trial_log.open(outcome.point)
            self._spaces[trial_log.evaluations[number].arm] = outcome.space
            if outcome.score is not None:
                self._search.learn(number, outcome.score)
            trial_log.close(
                number, math.nan if outcome.score is None else outcome.score, outcome.error
            )
            self._learnt.append(outcome)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Plan the trial. See `optuna.samplers.BaseSampler`."""
        with self._lock:
            self._catch_up(study)
            rng = generator(self._seed, "ask", trial.number)
            proposal = self._search.propose(rng)
            self._planned.pop(trial.number, None)
            if proposal is Next.GUIDED:
                self._planned[trial.number] = self._guided(study, trial, int(rng.integers(2**32)))
            elif isinstance(proposal, int):
                self._planned[trial.number] = dict(self._search.trial_log.points[proposal])

    def _guided(self, study: optuna.Study, trial: FrozenTrial, seed: int) -> dict[str, Any]:
        """A promising configuration with the same parameters as the best one so far."""
        trial_log, blind = self._search.trial_log, RandomSampler(seed).sample_independent
        space = self._spaces[trial_log.best_mean(trial_log.contenders)]

        def row(point: Any) -> list[float] | None:
            config = dict(point)
            if all(name in config and allows(x, config[name]) for name, x in space.items()):
                return [x.to_internal_repr(config[name]) for name, x in space.items()]
            return None

        offered = [
            {name: blind(study, trial, name, x) for name, x in space.items()}
            for _ in range(guide.CANDIDATES)
        ]
        unordered = np.array([isinstance(x, CategoricalDistribution) for x in space.values()])
        return offered[
            guide.most_promising(trial_log, np.array(list(map(row, offered))), unordered, row)
        ]

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, Any]:
        """It uses none. See `optuna.samplers.BaseSampler`."""
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Any
    ) -> dict[str, Any]:
        """It samples nothing jointly. See `optuna.samplers.BaseSampler`."""
        _refuse_several_objectives(study)
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """The planned value, or a new draw. See `optuna.samplers.BaseSampler`."""
        _refuse_several_objectives(study)
        # By name and one at a time, so that a space may depend on earlier suggestions.
        planned = self._planned.get(trial.number, {})
        if param_name in planned and allows(param_distribution, planned[param_name]):
            return planned[param_name]
        # Seeded by the trial, so that a resumed study does not draw its first configurations again.
        seed = generator(self._seed, f"suggest {param_name}", trial.number).integers(2**32)
        return RandomSampler(int(seed)).sample_independent(
            study, trial, param_name, param_distribution
        )

    def recommend(self, study: optuna.Study) -> result.Result:
        """The best configuration by its pooled scores, of those that are feasible today.

        A pruned trial counts as a low score if its configuration has completed one before.

        Parameters
        ----------
        study
            The study that this sampler ran.

        Returns
        -------
        Result
            The `best_config`, its `best_score`, and tables of every evaluation and configuration.
        """
        with self._lock:
            self._catch_up(study)
            return result.of(self._search, [dict(point) for point in self._search.trial_log.points])


def _refuse_several_objectives(study: optuna.Study) -> None:
    if len(study.directions) > 1:
        raise InputError("OptunaSampler tunes one objective, and this study has several.")
