"""The tuner beside its peers.

python -m benchmarks.tuning [reservoirs] [brackets] [functions] [tasks] [fresh_tasks] [overhead]
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import numpyro.distributions as dist
import optuna
import sklearn
from scipy import stats
from sklearn import datasets, kernel_ridge, linear_model, neighbors, preprocessing, svm, tree
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import HalvingRandomSearchCV, KFold

import ppl_bandits as pb
from benchmarks.report import publish, run_parts
from ppl_bandits.reproduce import tuning_tasks
from ppl_bandits.reproduce.tuning import METHODS
from ppl_bandits.tuning import halving, top_two

SEEDS, BUDGET, FRESH = 15, 80, 20
# Read from the figures of Shang (2021, chapter 6), at a budget of 384.
_PUBLISHED = {
    "Hyperband": (0.0271, 0.0227, 0.255, 0.0101),
    "H-TTTS": (0.0258, 0.0256, 0.266, 0.0081),
}
_publish = partial(publish, "tuning")


def _mean_and_error(values: Any, digits: int = 4) -> str:
    return f"{np.mean(values):.{digits}f} ± {stats.sem(values):.{digits}f}"


def reservoirs() -> None:
    methods, rows = list(METHODS)[:5], []
    for name in tuning_tasks.RESERVOIRS:
        run = partial(tuning_tasks.reservoir_regret, name)
        regrets = ([run(METHODS[method], 384, seed) for seed in range(50)] for method in methods)
        rows.append([name, *map(_mean_and_error, regrets)])
    _publish("reservoirs", ["Reservoir", *methods], rows)


def brackets() -> None:
    """The methods with brackets, when one bracket has the whole budget."""
    size, rows = halving.most_to_halve(384), []
    alone = [[(size >> i, 1 << i) for i in range(size.bit_length() - 1)]]
    with (
        patch.object(halving, "hyperband_brackets", return_value=alone),
        patch.object(top_two, "hyperband_brackets", return_value=alone),
    ):
        for place, name in enumerate(tuning_tasks.RESERVOIRS):
            rows.append([name])
            for method, published in _PUBLISHED.items():
                run = partial(tuning_tasks.reservoir_regret, name, METHODS[method], 384)
                rows[-1] += [_mean_and_error(list(map(run, range(50)))), f"{published[place]:g}"]
    _publish("brackets", ["Reservoir", "Hyperband", "Published", "H-TTTS", "Published"], rows)


def functions() -> None:
    methods, rows = list(METHODS)[5:], []
    for name in ("Branin", "Himmelblau", "Rastrigin"):
        for budget in (100, 500):
            run = partial(tuning_tasks.function_regret, name)
            regrets = ([run(METHODS[m], budget, seed) for seed in range(SEEDS)] for m in methods)
            rows.append([name, budget, *map(_mean_and_error, regrets)])
    _publish("functions", ["Function", "Budget", *methods], rows)


class Task(NamedTuple):
    """A range is a list of choices, or the ends of a log scale, which are whole for integers."""

    estimator: Callable[..., Any]
    load: Callable[..., Any]
    ranges: dict[str, Any]

    def space(self) -> dict[str, Any]:
        def prior(ends: Any) -> Any:
            scale = dist.LogUniform(*map(float, ends))
            return pb.tuning.Rounded(scale) if isinstance(ends[0], int) else scale

        return {k: v if isinstance(v, list) else prior(v) for k, v in self.ranges.items()}

    def suggest(self, trial: optuna.Trial) -> dict[str, Any]:
        def one(name: str, ends: Any) -> Any:
            if isinstance(ends, list):
                return trial.suggest_categorical(name, ends)
            suggest = trial.suggest_int if isinstance(ends[0], int) else trial.suggest_float
            return suggest(name, *ends, log=True)

        return {name: one(name, ends) for name, ends in self.ranges.items()}


class _LogScale(NamedTuple):
    low: float
    high: float

    def rvs(self, random_state: Any) -> float:
        value = np.exp(random_state.uniform(np.log(self.low), np.log(self.high)))
        return round(value) if isinstance(self.low, int) else value


_RBF = {"C": (1e-5, 1e5), "gamma": (1e-5, 1e5)}
_TREE = {"max_depth": (1, 20), "min_samples_leaf": (1, 60), "max_features": (0.1, 1.0)}
_TREE |= {"splitter": ["best", "random"]}
_SGD = {"alpha": (1e-6, 1.0), "eta0": (1e-4, 10.0), "loss": ["hinge", "log_loss", "perceptron"]}
TASKS = {
    "SVM, wine": Task(svm.SVC, datasets.load_wine, _RBF),
    "SVM, breast cancer": Task(svm.SVC, datasets.load_breast_cancer, _RBF),
    "SGD, breast cancer": Task(
        partial(linear_model.SGDClassifier, learning_rate="constant", max_iter=10, tol=None),
        datasets.load_breast_cancer,
        _SGD,
    ),
    "Tree, wine": Task(tree.DecisionTreeClassifier, datasets.load_wine, _TREE),
    "Tree, diabetes": Task(tree.DecisionTreeRegressor, datasets.load_diabetes, _TREE),
}


def _unseeded(kind: Any) -> Callable[..., Any]:
    return lambda random_state, **config: kind(**config)


def _made(make: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda return_X_y: make(random_state=0, **options)


def _digits(return_X_y: bool) -> Any:
    return [part[:300] for part in datasets.load_digits(return_X_y=True)]


# These were fixed before they were first run, and had no part in choosing the default.
FRESH_TASKS = {
    "Neighbours, digits": Task(
        _unseeded(neighbors.KNeighborsClassifier),
        _digits,
        {"n_neighbors": (1, 100), "weights": ["uniform", "distance"], "p": [1, 2]},
    ),
    "Kernel ridge, Friedman 1": Task(
        _unseeded(kernel_ridge.KernelRidge),
        _made(datasets.make_friedman1, n_samples=150, noise=1),
        {"alpha": (1e-6, 1e2), "gamma": (1e-5, 10.0), "kernel": ["rbf", "laplacian", "poly"]},
    ),
    "Elastic net, sparse signal": Task(
        partial(linear_model.ElasticNet, max_iter=200),
        _made(datasets.make_regression, n_samples=80, n_features=100, noise=40),
        {"alpha": (1e-3, 1e3), "l1_ratio": (0.01, 1.0), "selection": ["cyclic", "random"]},
    ),
    "SVR, diabetes": Task(
        _unseeded(svm.SVR),
        lambda return_X_y: [part[:200] for part in datasets.load_diabetes(return_X_y=True)],
        {"C": (0.1, 1e3), "gamma": (1e-4, 10.0), "epsilon": (0.1, 100.0)},
    ),
    "Extra tree, moons": Task(
        tree.ExtraTreeClassifier,
        _made(datasets.make_moons, n_samples=400, noise=0.3),
        {"max_depth": (1, 30), "min_samples_leaf": (1, 60), "ccp_alpha": (1e-5, 0.1)}
        | {"max_features": [1, 2]},
    ),
    "SGD, Friedman 3": Task(
        partial(linear_model.SGDRegressor, max_iter=10, tol=None),
        _made(datasets.make_friedman3, n_samples=200, noise=0.1),
        {"alpha": (1e-6, 10.0), "eta0": (1e-4, 1.0), "power_t": (0.05, 1.0)}
        | {"loss": ["squared_error", "huber", "epsilon_insensitive"]},
    ),
}


def _loss(task: Task, data: Any, rng: np.random.Generator, config: dict[str, Any]) -> float:
    """One freshly shuffled 3-fold cross-validation: the error rate, or 1 - R^2."""
    (x, y), losses = data, []
    folds = rng.permutation(len(y)) % 3
    for test in (folds == i for i in range(3)):
        model = task.estimator(**config, random_state=rng.integers(2**31))
        guess, truth = model.fit(x[~test], y[~test]).predict(x[test]), y[test]
        is_class = y.dtype.kind == "i"
        losses.append(
            np.mean(guess != truth) if is_class else np.mean((guess - truth) ** 2) / y.var()
        )
    return float(np.mean(losses))


def _ours(method: Any, task: Task, data: Any, seed: int) -> dict[str, Any]:
    loss = partial(_loss, task, data, np.random.default_rng([seed, 99]))
    options = {"budget": BUDGET, "method": method, "seed": seed, "progress": False}
    return pb.tuning.minimize(loss, task.space(), **options).best_config


def _tpe(task: Task, data: Any, seed: int) -> dict[str, Any]:
    loss = partial(_loss, task, data, np.random.default_rng([seed, 99]))
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda trial: loss(task.suggest(trial)), BUDGET)
    return study.best_params


def _halving(task: Task, data: Any, seed: int) -> dict[str, Any]:
    """54, 18 and 6 candidates, on a ninth, a third and all of the rows."""
    space = {k: v if isinstance(v, list) else _LogScale(*v) for k, v in task.ranges.items()}
    search = HalvingRandomSearchCV(
        task.estimator(random_state=seed),
        space,
        n_candidates=54,
        min_resources=len(data[1]) // 9,
        cv=KFold(3, shuffle=True, random_state=seed),
        refit=False,
        return_train_score=False,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore"):
        return search.fit(*data).best_params_


SEARCHES = {
    "Default": partial(_ours, "d-ttts"),
    "Random search": partial(_ours, "random"),
    "Halving search": _halving,
    "TPE": _tpe,
}


def _compare(block: str, chosen: dict[str, Task], searches: dict[str, Any]) -> None:
    """The recommended configuration's loss on fresh splits, in percent."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    warnings.simplefilter("ignore")
    rows = []
    for name, task in chosen.items():
        x, y = task.load(return_X_y=True)
        data, losses = (preprocessing.scale(x), y), np.zeros((len(searches), SEEDS, FRESH))
        for own, search in zip(losses, searches.values(), strict=True):
            for seed in range(SEEDS):
                config, rng = search(task, data, seed), np.random.default_rng([seed, 100])
                own[seed] = [100 * _loss(task, data, rng, config) for _ in range(FRESH)]
        noise, means = f"{losses[0].std(axis=1, ddof=1).mean():.2f}", losses.mean(axis=2)
        lead = f"{stats.ttest_rel(means[-1], means[0]).statistic:+.1f}"
        rows.append([name, noise, *(_mean_and_error(own, 2) for own in means), lead])
        print(*rows[-1], sep=" | ", flush=True)
    _publish(block, ["Task", "One evaluation's sd", *searches, "Lead on TPE, in errors"], rows)


def tasks() -> None:
    _compare("tasks", TASKS, SEARCHES)


def fresh_tasks() -> None:
    _compare("fresh", FRESH_TASKS, {x: SEARCHES[x] for x in ("Default", "Random search", "TPE")})


def overhead() -> None:
    """1,000 evaluations of an objective that costs nothing, with any compiling included."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    task, rng = TASKS["SGD, breast cancer"], np.random.default_rng(0)

    def loss(config: dict[str, Any]) -> float:
        return float(
            np.clip(0.2 + 0.002 * np.log(config["alpha"] * 1e3) ** 2 + 0.05 * rng.normal(), 0, 1)
        )

    def study(sampler: Any) -> None:
        optuna.create_study(sampler=sampler).optimize(lambda trial: loss(task.suggest(trial)), 1000)

    ours = partial(pb.tuning.minimize, loss, task.space(), budget=1000, seed=0, progress=False)
    times = {}
    for name, run in {
        "TPE": partial(study, optuna.samplers.TPESampler(seed=0)),
        "`minimize`": ours,
        '`minimize`, `model="binarized"`': partial(ours, method=METHODS["D-TTTS, capped"]),
        "`OptunaSampler`": partial(study, pb.tuning.OptunaSampler(1000, seed=0)),
    }.items():
        began = time.perf_counter()
        run()
        times[name] = time.perf_counter() - began
    rows = [[name, f"{x:.2f}", f"{x / times['TPE']:.2f}"] for name, x in times.items()]
    _publish("overhead", ["Tuner", "An evaluation, ms", "Ratio to TPE"], rows)


if __name__ == "__main__":
    run_parts(reservoirs, brackets, functions, tasks, fresh_tasks, overhead)
