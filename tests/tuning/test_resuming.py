"""A search survives a changed program, a broken executor and a talkative objective."""

import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from sklearn.svm import SVC

from ppl_bandits.tuning import maximize


def scaled(k):
    return lambda x: k * x


class Plain:
    def __init__(self, k):
        self.k = k


@pytest.mark.parametrize(
    "make",
    [lambda k: {"lr": k}, lambda k: SVC(C=k), scaled, Plain, np.ones, partial(partial, max)],
    ids=["dict", "estimator", "closure", "object", "array", "partial"],
)
def test_choices_are_known_by_their_content(make, tmp_path):
    def search(*ks, budget):
        space = {"choice": [make(k) for k in ks]}
        return maximize(lambda config: 1.0, space, budget=budget, path=tmp_path / "search")

    search(1, 2, budget=4)
    assert len(search(1, 2, budget=6).history) == 6
    with pytest.raises(ValueError, match="other choices for choice, or with them in another order"):
        search(2, 1, budget=8)


@pytest.mark.parametrize("how", ["a worker dies", "it is shut down"])
def test_a_broken_executor_leaves_the_result_so_far(how, tmp_path):
    calls = []

    def objective(config):
        calls.append(config)
        if len(calls) == 6 and how == "a worker dies":
            raise BrokenExecutor
        if len(calls) == 5 and how == "it is shut down":
            executor.shutdown(wait=False)
        return config["x"]

    search = partial(maximize, objective, {"x": range(99)}, budget=12, path=tmp_path / "search")
    with ThreadPoolExecutor(1) as executor, pytest.warns(UserWarning, match="executor broke"):
        found = search(executor=executor)
    assert found.interrupted and list(found.history["status"]) == ["ok"] * 5 + ["running"]
    assert list(search().history["status"]) == ["ok"] * 12


def test_an_objectives_output_goes_where_it_did(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    streams = sys.stdout, sys.stderr

    def objective(config):
        print("[bold]epoch 1")
        return float((sys.stdout, sys.stderr) == streams)

    assert maximize(objective, {"x": range(9)}, budget=3, progress=True).best_score == 1
    assert capsys.readouterr().out == "[bold]epoch 1\n" * 3
