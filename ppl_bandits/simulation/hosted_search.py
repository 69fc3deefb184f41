"""The runs of `identify`, on the host. Those of a chunk play side by side until each has ended."""

import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import Static, compiled, compiling_time
from ppl_bandits._utils._numerics import Tree
from ppl_bandits.agent import best_arm, decisions, guardrails, posterior
from ppl_bandits.agent.setup import Setup
from ppl_bandits.simulation.late import runs_of
from ppl_bandits.simulation.plan import Plan, Progress, judged, judged_by_rewards
from ppl_bandits.simulation.results import Outcome, Results, Searched
from ppl_bandits.simulation.side_by_side import Runs, Start
from ppl_bandits.simulation.spread import Tick
from ppl_bandits.stopping.beliefs import from_draws
from ppl_bandits.stopping.discounts import Discounts
from ppl_bandits.stopping.rule import DRAWS, Stopping

# A closed form's checks are made so many at a time, and a run may play on for that long in vain.
_CHECKS_AT_ONCE = 16
# A run gets a verdict only if so many draws from its pools leave it a chance of stopping.
_FIRST_DRAWS = 128


class HostedSearch(NamedTuple):
    start: Start
    plan: Plan

    def __call__(self, chunk: range, device: Any, tick: Tick) -> Searched:
        began = time.perf_counter()
        with compiling_time() as compiling:
            runs = runs_of(self.start, chunk)
            search = _Search(runs, self.plan, self.start.setup)
            while playing := len(runs.playing):
                if self.plan.stopping.model is not None:
                    search.check_by_rewards()
                elif self.plan.fixed_budget:
                    search.spend_budget()
                else:
                    search.check_by_draws()
                runs.playing = (~search.outcome.ended).nonzero()[0]
                tick(playing - len(runs.playing))
        playing_time = time.perf_counter() - began - compiling.seconds
        results = Results(search.outcome, runs.first_worth, runs.faults)
        return Searched(results, compiling.seconds, playing_time)


class _Search:
    """Each of its public methods plays to a check, and ends the runs that then may."""

    def __init__(self, runs: Runs, plan: Plan, setup: Setup) -> None:
        self._setup = setup
        self._runs, self._plan, size = runs, plan, len(runs.playing)
        ended, stopped = np.zeros((2, size), bool)
        rounds, standings = np.zeros(size, int), np.zeros(runs.pulls.shape)
        self.outcome = Outcome(ended, stopped, rounds, 0 * rounds, runs.pulls.copy(), standings)

    def _play_to_check(self) -> Progress:
        runs = self._runs
        for _ in range(runs.played, self._plan.check_after(runs.played)):
            runs.play_round()
        _, history, _, chooser = (
            runs.recommending if self._plan.fixed_budget else runs.now
        ).running
        pulls, means = decisions.counted_pulls(history), history.mean_rewards
        by_run = (x if x is None else x.reshape(history.runs, -1) for x in (pulls, means))
        return Progress(runs.keys, chooser.state, np.int32(runs.played), *by_run)

    def _end(self, places: Any, stopped: Any, rounds: Any, pulls: Any, standings: Any) -> None:
        outcome = self.outcome
        outcome.ended[places], outcome.stopped[places], outcome.rounds[places] = (
            True,
            stopped,
            rounds,
        )
        outcome.pulls[places], outcome.standings[places] = pulls, standings

    def check_by_rewards(self) -> None:
        runs, checks, made = self._runs, list[Progress](), []
        while len(checks) < _CHECKS_AT_ONCE and runs.played < self._plan.last_round:
            checks.append(self._play_to_check())
            made.append(runs.pulls.copy())
        checks += checks[-1:] * (_CHECKS_AT_ONCE - len(checks))
        rounds, pulls, means = (np.array(x) for x in list(zip(*checks, strict=True))[2:])
        given = Progress(runs.keys, checks[-1].policy_state, rounds, pulls, means)
        found = jax.device_get(_by_rewards(runs.now.running.chooser.static, self._plan, given))
        ended = runs.playing[found.ended[:, runs.playing].any(axis=0)]
        first = found.ended[:, ended].argmax(axis=0), ended
        self._end(
            ended,
            found.stopped[first],
            rounds[first[0]],
            np.array(made)[first],
            found.standings[first],
        )

    def spend_budget(self) -> None:
        runs, progress = self._runs, self._play_to_check()
        bandit = runs.recommending.running
        blocks = bandit.fresh_draws(runs.now.streams.read_only.generator(), 1, DRAWS)
        values = np.concatenate([self._values(block.z[0]) for block in blocks], axis=1)
        standings = np.asarray(_by_draws(bandit.chooser.static, self._plan, progress, values))
        self._end(runs.playing, True, runs.played, runs.pulls, standings)

    def _values(self, z: np.ndarray) -> np.ndarray:
        """Those (run, draw, arm) in their first rounds, under draws of the playing runs.

        An arm that fails the requirement is worth less than any that meets it.
        """
        runs, evaluator = self._runs, self._runs.now.running.evaluator
        z = z.reshape(len(z), len(runs.playing), -1, z.shape[-1]).swapaxes(0, 1)
        request, require = (
            runs.first_requests.only(runs.playing).over_draws(),
            self._setup.require,
        )
        margins = None if require is None else evaluator.margins(require, z, request)
        return guardrails.worth(evaluator.values(z, request), margins)

    def check_by_draws(self) -> None:
        runs, progress = self._runs, self._play_to_check()
        is_last = runs.played >= self._plan.last_round
        are_all_judged = is_last or runs.allowed is not None
        for place in (runs.playing if are_all_judged else self._hopeful(progress)).tolist():
            verdict, _, fails, objection = self._verdict(place)
            if runs.allowed is not None:
                runs.allowed[place] = ~fails
            if verdict.stop or is_last or fails.all() or objection == best_arm.UNGRADED:
                standings = np.arange(runs.pulls.shape[1]) == verdict.arm
                self._end(place, verdict.stop, runs.played, runs.pulls[place], standings)

    def _hopeful(self, progress: Progress) -> np.ndarray:
        """The playing runs that a verdict might stop."""
        runs, (evaluator, history, posteriors, _) = self._runs, self._runs.now.running
        count, rng = evaluator.model.n_posteriors, runs.now.streams.read_only.generator()
        among = (runs.playing[:, None] * count + np.arange(count)).ravel()
        with np.errstate(all="ignore"):
            z = posteriors.draw(rng, history, among, _FIRST_DRAWS)[1]
        values = np.zeros((history.runs, _FIRST_DRAWS, evaluator.model.n_arms), z.dtype)
        values[runs.playing] = self._values(z)
        found = _are_hopeful(evaluator.model.joint, self._plan.stopping, values, progress.pulls)
        return runs.playing[np.asarray(found)[runs.playing]]

    def _verdict(self, place: int) -> best_arm.Weighed:
        """The live agent's own, on this run's rows."""
        runs = self._runs
        bandit, rng = runs.bandit_of(place), runs.now.streams.read_only.generator()
        request = runs.first_requests.at(place)

        def paired_draws(size: int) -> tuple[np.ndarray, np.ndarray]:
            drawn = posterior.chains_of_draws(bandit, rng, request, 1, size)
            runs.record(place, drawn.faults)
            return drawn.z[0], drawn.values[0]

        setup, margins = self._setup, partial(bandit.evaluator.margins, request=request)
        draws = best_arm.Draws(lambda n: paired_draws(n)[1], paired_draws, setup.require, margins)
        return best_arm.weighed_evidence(bandit, setup.arms, self._plan.stopping, draws)


_OVER_RUNS = Progress(0, 0, None, 0, 0)  # type: ignore[arg-type]


@compiled
def _by_rewards(policy: Static, plan: Plan, checks: Progress) -> Outcome:
    """With the axes (check, run). All checks have the keys and the policy's states of the last."""
    over_runs = jax.vmap(partial(judged_by_rewards, policy.value, plan), (_OVER_RUNS,))
    checks = checks._replace(key=checks.key[: checks.pulls.shape[1]])
    return jax.vmap(over_runs, (Progress(None, None, 0, 0, 0),))(checks)  # type: ignore[arg-type]


@compiled(runs_once=True)
def _by_draws(policy: Static, plan: Plan, progress: Progress, values: jax.Array) -> jax.Array:
    def one(run: Progress, values: jax.Array) -> jax.Array:
        belief = from_draws(values, jnp.ones_like(values))
        return judged(policy.value, plan, run, belief, False).standings

    return jax.vmap(one, (_OVER_RUNS, 0))(
        progress._replace(key=progress.key[: len(values)]), values
    )


@compiled
def _are_hopeful(joint: bool, stopping: Stopping, values: jax.Array, pulls: jax.Array) -> Tree:
    def one(values: jax.Array, pulls: jax.Array) -> jax.Array:
        belief, everyone = from_draws(values, jnp.ones_like(values)), jnp.ones(len(pulls), bool)
        found = stopping.judge(belief, everyone, pulls.sum(), Discounts.of_pulls(pulls, joint))
        # Three standard errors of an estimated variance.
        return found.statistic * (1 + 3 * (2 / _FIRST_DRAWS) ** 0.5) > found.threshold

    return jax.vmap(one)(values, pulls)
