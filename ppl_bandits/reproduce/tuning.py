"""`ppl-bandits reproduce tuning`."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas
from matplotlib.figure import Figure

from ppl_bandits import tuning
from ppl_bandits._utils import _output as output
from ppl_bandits._utils._progress import progress_bar
from ppl_bandits.reproduce import tuning_tasks

METHODS = {
    "D-TTTS, capped": tuning.DTTTS(model="binarized"),
    "D-TTTS, no cap": tuning.DTTTS(model="binarized", cap=None),
    "H-TTTS": tuning.HTTTS(model="binarized"),
    "Hyperband": tuning.Hyperband(),
    "ISHA": tuning.ISHA(),
    "GPO": tuning.GPO(span=1),
    "Random search": tuning.RandomSearch(),
    "Default": tuning.DTTTS(),
}


class Study(NamedTuple):
    run: Callable[[str, Any, int, int], float]
    problems: Iterable[str]
    methods: list[str]
    budgets: tuple[int, ...]
    measure: str = "Simple regret"


STUDIES = [
    Study(
        tuning_tasks.reservoir_regret, tuning_tasks.RESERVOIRS, list(METHODS)[:5], (64, 160, 384)
    ),
    Study(
        tuning_tasks.function_regret, tuning_tasks.FUNCTIONS, list(METHODS)[5:], (100, 500, 2000)
    ),
    Study(
        tuning_tasks.svm_error,
        ["wine", "breast cancer"],
        ["D-TTTS, no cap", "Hyperband", "Random search", "Default"],
        (24, 81),
        "Error on fresh splits",
    ),
]


def reproduce(out: Path, *, runs: int, seed: int) -> None:
    if find_spec("sklearn") is None:
        raise ModuleNotFoundError(
            'The SVM needs scikit-learn. In the clone, run pip install ".[sklearn]".'
        )
    out.mkdir(parents=True, exist_ok=True)
    cases = [(s, *case) for s in STUDIES for case in product(s.problems, s.methods, s.budgets)]
    results = {}
    with progress_bar("Tuning", len(cases), None) as tick:
        for study, problem, method, budget in cases:
            seeds = range(seed * runs, (seed + 1) * runs)
            results[problem, method, budget] = [
                study.run(problem, METHODS[method], budget, s) for s in seeds
            ]
            tick(1)
    each = pandas.DataFrame(results).T.rename_axis(["problem", "method", "budget"])
    table = pandas.DataFrame({"mean": each.mean(axis=1), "standard_error": each.sem(axis=1)})
    table.to_csv(out / "tuning.csv")
    _plot(table).savefig(out / "tuning.png", dpi=110)
    largest = table.groupby(["problem", "method"], sort=False).tail(1)
    title = f"Regret or error at the largest budget (mean of {runs:,} runs)"
    output.show(title, largest.map("{:.4f}".format))
    print(f"Wrote tuning.png and tuning.csv in {out}")


def _plot(table: pandas.DataFrame) -> Figure:
    figure = Figure(figsize=(13, 3 * len(STUDIES)), layout="constrained")
    colours = {name: f"C{i}" for i, name in enumerate(METHODS)}
    for row, study in zip(figure.subplots(len(STUDIES), 4, squeeze=False), STUDIES, strict=True):
        for axes, problem in zip(row, study.problems, strict=False):
            for method in study.methods:
                mean, error = table.xs(problem).xs(method).to_numpy().T
                axes.errorbar(
                    study.budgets, mean, error, color=colours[method], label=method, marker="."
                )
            axes.set(title=problem.capitalize(), xlabel="Evaluations", xscale="log", ylim=(0, None))
            axes.set_xticks(study.budgets, map(str, study.budgets))
            axes.minorticks_off()
        for unused in row[len(list(study.problems)) :]:
            unused.set_visible(False)
        row[0].set_ylabel(study.measure)
        row[0].legend(fontsize=8)
    return figure
