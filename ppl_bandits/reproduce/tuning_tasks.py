"""The tuning papers' problems. Each run returns the true shortfall of the recommendation."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import optimize

from ppl_bandits import tuning

NOISE_SD = 0.1
RESERVOIRS = {f"Beta({a:g}, {b:g})": (a, b) for a, b in [(1, 1), (3, 1), (1, 3), (0.5, 0.5)]}


def reservoir_regret(name: str, method: Any, budget: int, seed: int) -> float:
    """Bernoulli arms whose means come from a Beta distribution."""
    rng, space = np.random.default_rng(seed), {"mean": dist.Beta(*map(float, RESERVOIRS[name]))}
    options: dict[str, Any] = {"budget": budget, "method": method, "seed": seed, "progress": False}
    found = tuning.maximize(lambda config: rng.random() < config["mean"], space, **options)
    return 1 - found.best_config["mean"]


class Function(NamedTuple):
    formula: Callable[[np.ndarray], Any]
    box: tuple[tuple[float, float], ...]
    minimum: float
    # Each run moves each side of the box down by a random amount, up to this.
    shift: float = 0


def _branin(x: np.ndarray) -> float:
    valley = x[1] - 5.1 * x[0] ** 2 / (4 * np.pi**2) + 5 * x[0] / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


FUNCTIONS = {
    "Branin": Function(_branin, ((-5, 10), (0, 15)), 0.397887),
    "Himmelblau": Function(
        lambda x: (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2, ((-6, 6),) * 2, 0
    ),
    "Rosenbrock": Function(
        lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, ((-3, 3),) * 2, 0
    ),
    # A tree begins at the centre of the box, and every whole-numbered point is a local minimum.
    "Rastrigin": Function(
        lambda x: np.sum(10 + x**2 - 10 * np.cos(2 * np.pi * x), axis=0), ((-4.12, 6.12),) * 5, 0, 2
    ),
}


@cache
def _span(name: str) -> float:
    formula, box, minimum, _ = FUNCTIONS[name]
    return -optimize.differential_evolution(lambda x: -formula(x), box, rng=0).fun - minimum


def function_regret(name: str, method: Any, budget: int, seed: int) -> float:
    """A test function rescaled to the range from 0 to 1, with normal noise."""
    (formula, box, minimum, shift), rng = FUNCTIONS[name], np.random.default_rng(seed)
    sides = np.array(box) - (rng.uniform(0, shift, (len(box), 1)) if shift else 0)

    def shortfall(config: dict[str, float]) -> float:
        return (formula(np.array(list(config.values()))) - minimum) / _span(name)

    space = {f"x{i}": dist.Uniform(*map(float, side)) for i, side in enumerate(sides)}
    options: dict[str, Any] = {"budget": budget, "method": method, "seed": seed, "progress": False}
    found = tuning.minimize(lambda x: shortfall(x) + NOISE_SD * rng.normal(), space, **options)
    return shortfall(found.best_config)


def svm_error(name: str, method: Any, budget: int, seed: int) -> float:
    """An RBF SVM on one of scikit-learn's data sets. Its error is measured on fresh splits."""
    from sklearn import datasets, model_selection, preprocessing, svm

    x, y = getattr(datasets, f"load_{name.replace(' ', '_')}")(return_X_y=True)
    x, rng = preprocessing.scale(x), np.random.default_rng(seed)

    def error(config: dict[str, float]) -> float:
        folds = model_selection.StratifiedKFold(3, shuffle=True, random_state=rng.integers(2**31))
        return 1 - model_selection.cross_val_score(svm.SVC(**config), x, y, cv=folds).mean()

    space = dict.fromkeys(["C", "gamma"], dist.LogUniform(1e-5, 1e5))
    found = tuning.minimize(error, space, budget=budget, method=method, seed=seed, progress=False)
    return float(np.mean([error(found.best_config) for _ in range(5)]))
