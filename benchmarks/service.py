"""Forgetting, and decisions by id.

python -m benchmarks.service [regret] [peer] [neglect] [fidelity] [cost]
"""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import mean_and_error, publish, publish_rows, run_parts

HORIZON, RUNS, PEER_RUNS = 5000, 40, 4
RATES = (1, 0.999, 0.99)
_publish = partial(publish, "service")
_WEIGHTS = np.random.default_rng(0).normal(size=(3, 3, 5))
# Each is the arms' means, or their logistic weights, in stretches of equal length.
PROBLEMS = {
    "Switching": [
        (0.3, 0.5, 0.9),
        (0.3, 0.2, 0.9),
        (0.3, 0.2, 0.1),
        (0.7, 0.2, 0.1),
        (0.7, 0.5, 0.1),
    ],
    "Steady": [(0.3, 0.4, 0.5)],
    "Slow drift": 0.5 + 0.3 * np.sin(2 * np.pi * (np.arange(25)[:, None] / 25 + np.arange(3) / 3)),
    "A neglected arm improves": [(0.2, 0.4, 0.6), (0.9, 0.4, 0.6)],
    "Logistic weights change": _WEIGHTS[[0, 1, 2, 0]],
}


def _our_regrets(stretches: np.ndarray, forget: Any) -> np.ndarray:
    if stretches.ndim == 2:
        agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact", forget=forget)
        worlds, runs = list(map(pb.envs.Bernoulli, stretches)), RUNS
    else:
        contexts = np.random.default_rng(1).normal(size=(10_000, 5))
        agent, runs = pb.Agent(truth.logistic, 3, forget=forget), PEER_RUNS
        worlds = [
            pb.envs.FromModel(truth.logistic, 3, params={"w": w}, context=contexts)
            for w in stretches
        ]
    env = pb.envs.Switching(worlds, HORIZON // len(worlds))
    return pb.simulate(agent, env, horizon=HORIZON, runs=runs, seed=1).regret[:, -1].values


def _peer_regret(stretches: np.ndarray, rate: float, seed: int) -> float:
    """Stabilised forgetting on every arm, applied every ten rounds."""
    import bayesianbandits as bb

    def arm(label: int) -> Any:
        if stretches.ndim == 2:
            learner = bb.DirichletClassifier({0: 1, 1: 1})
            return bb.Arm(label, lambda draws: draws[..., 1], learner=learner)
        return bb.Arm(label, learner=bb.BayesianGLM(approximator=bb.LaplaceApproximator(n_iter=1)))

    rng, regret = np.random.default_rng(seed), 0.0
    agent = bb.ContextualAgent(list(map(arm, range(3))), bb.ThompsonSampling(), random_seed=seed)
    for t in range(HORIZON):
        own = stretches[t * len(stretches) // HORIZON]
        x = np.ones((1, 1)) if own.ndim == 1 else rng.normal(size=(1, 5))
        means, (chosen,) = own if own.ndim == 1 else special.expit(own @ x[0]), agent.pull(x)
        agent.update(x, np.array([int(rng.random() < means[chosen])]))
        regret += means.max() - means[chosen]
        if rate < 1 and t % 10 == 9:
            agent.decay(bb.StabilizedForgetting(rate), steps=10)
    return regret


def regret() -> None:
    for name, stretches in PROBLEMS.items():
        found = (mean_and_error(_our_regrets(np.array(stretches), x)) for x in (None, "auto"))
        publish_rows(
            "service",
            "regret",
            ["Problem", "No forgetting", '`"auto"`'],
            [[name, *found]],
        )


def peer() -> None:
    found = np.array(
        [
            [[_peer_regret(np.array(own), x, seed) for seed in range(PEER_RUNS)] for x in RATES]
            for own in PROBLEMS.values()
        ]
    )
    overall, rows = int(found.mean(axis=2).sum(axis=0).argmin()), []
    for name, own in sorted(zip(PROBLEMS, found, strict=True)):
        best = int(own.mean(axis=1).argmin())
        rows.append(
            [name, f"{mean_and_error(own[best])} at {RATES[best]}", mean_and_error(own[overall])]
        )
    header = ["Problem", "bayesianbandits, its best rate", f"bayesianbandits at {RATES[overall]}"]
    _publish("peer", header, rows)


class Improving(NamedTuple):
    """Arms with these `means`, of which the first may take the mean `improved` half way."""

    agent: Callable[..., pb.Agent]
    world: Callable[[Any], pb.Environment]
    means: Sequence[float]
    improved: float
    horizon: int
    runs: int = 16


def _exact(family: Any) -> Callable[..., pb.Agent]:
    return partial(pb.Agent, family, sampler="exact")


def _with_contexts(intercepts: Sequence[float]) -> pb.Environment:
    contexts = np.column_stack([np.ones(1000), np.random.default_rng(1).normal(size=(1000, 2))])
    weights = np.column_stack([intercepts, 0.3 * _WEIGHTS[0, :, :2]])
    return pb.envs.FromModel(truth.logistic, 3, params={"w": weights}, context=contexts)


_CLICKS = _exact(pb.families.Bernoulli()), pb.envs.Bernoulli
IMPROVING = {
    "Ten rates from 0.1 to 0.6; 0.85": Improving(*_CLICKS, np.linspace(0.1, 0.6, 10), 0.85, 6000),
    "Rates 0.005, 0.01, 0.03; 0.08": Improving(*_CLICKS, (0.005, 0.01, 0.03), 0.08, 10_000, 16),
    "Normal means 0, 0.3, 0.6, 0.8; 1.5": Improving(
        _exact(pb.families.Gaussian()), pb.envs.Gaussian, (0, 0.3, 0.6, 0.8), 1.5, 3000
    ),
    "Poisson means 1, 3; 5": Improving(
        _exact(pb.families.Poisson()), pb.envs.Poisson, (1, 3), 5, 2000
    ),
    "Logistic intercepts -2, 0, 0.5; 2": Improving(
        partial(pb.Agent, truth.logistic), _with_contexts, (-2, 0, 0.5), 2, 3000, 8
    ),
}


def neglect() -> None:
    """What the checks of neglected arms cost where nothing changes, and gain where one improves."""
    for name, (make, world, means, improved, horizon, runs) in IMPROVING.items():
        steady = world(means)
        changing = pb.envs.Switching([steady, world([improved, *means[1:]])], horizon // 2)
        found = [
            pb.simulate(make(len(means), forget=forget), env, horizon=horizon, runs=runs, seed=2)
            for env in (steady, changing)
            for forget in (None, "auto")
        ]
        row = [name, horizon, runs, *(mean_and_error(x.regret.values[:, -1]) for x in found)]
        header = ["Arms; the first one's new mean", "Rounds", "Runs", "Steady, no forgetting"]
        header += ['Steady, `"auto"`', "Improves, no forgetting", 'Improves, `"auto"`']
        publish_rows("service", "neglect", header, [row])


RULES = [
    kind(size) for kind in (pb.forgetting.HalfLife, pb.forgetting.Window) for size in (100, 2000)
]


def _name(rule: Any) -> str:
    return f"`{type(rule).__name__}({rule.observations})`"


def fidelity() -> None:
    """Clicks on two arms whose rates swap, with a draw after every third row."""
    rows, size = [], 15_000
    for rule in RULES:
        rng, agent = (
            np.random.default_rng(0),
            pb.Agent(truth.clicks, 2, arm_params={"scale": [1, 1]}, forget=rule, seed=0),
        )
        arms = 1 * (rng.random(size) < 0.2)
        clicks = rng.random(size) < np.where((np.arange(size) // 4000 + arms) % 2, 0.1, 0.6)
        ages = np.arange(size)[::-1] / rule.observations
        weights = 0.5**ages if isinstance(rule, pb.forgetting.HalfLife) else 1.0 * (ages < 1)
        kinds, scores = np.eye(4)[2 * arms + ~clicks], []
        for t in range(size):
            agent.select(), agent.update(arms[t], clicks[t])
            if t % 3 == 2:
                shapes = 1 + (weights[-t - 1 :] @ kinds[: t + 1]).reshape(2, 2).T
                bandit = agent._now.bandit
                z = bandit.served_draws(rng, 1)[0, :, 0]
                scores.append(special.ndtri(special.betainc(*shapes, special.expit(z))))
        pairs = zip(agent.draw(size=20_000).T, shapes.T, strict=True)
        drawn = max(truth.w2_to_law(own, stats.beta(*shape)) for own, shape in pairs)
        served = max(truth.w2_to_law(own, stats.norm()) for own in np.transpose(scores))
        rows.append([_name(rule), drawn, served])
    _publish("fidelity", ["Rule", "W2 of `draw`", "W2 as served"], rows)


def cost() -> None:
    """Agents take turns, so that a slow spell of the machine falls on all."""
    rules, rng = [None, *RULES, "auto"], np.random.default_rng(0)
    kinds = {
        "Clicks, `exact`": partial(pb.Agent, pb.families.Bernoulli(), 3, sampler="exact"),
        "Clicks, `sgld`": partial(pb.Agent, pb.families.Bernoulli(), 3),
        "Logistic, 5 features": partial(pb.Agent, truth.logistic, 3),
    }
    rows = []
    for name, make in kinds.items():
        agents, seconds = [make(forget=x, seed=0) for x in rules], np.zeros((11, len(rules)))
        for turn in range(len(seconds)):
            x, luck = rng.normal(size=(300, 5)), rng.random((300, 1))
            is_logistic = "Logistic" in name
            clicks = 1 * (
                luck < (special.expit(x @ _WEIGHTS[0].T) if is_logistic else [0.3, 0.4, 0.5])
            )
            for place, agent in enumerate(agents):
                began = time.perf_counter()
                for context, own in zip(
                    x if is_logistic else [None] * 300, clicks.tolist(), strict=True
                ):
                    agent.update(arm := agent.select(context), own[arm], context)
                seconds[turn, place] = time.perf_counter() - began
        plain, *others = seconds[1:].mean(axis=0) / 300
        rows.append([name, f"{1e6 * plain:.0f}", *(f"{x / plain:.2f}" for x in others)])
    _publish("cost", ["Model", "Plain round, µs", *map(_name, RULES), '`"auto"`'], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.forgetting.ChangeWarning)
    run_parts(regret, peer, neglect, fidelity, cost)
