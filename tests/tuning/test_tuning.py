"""The tuner: its methods against known results, and its behaviour when things go wrong."""

import math
import threading
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import integrate, stats

import ppl_bandits as pb
from ppl_bandits.reproduce import tuning as tuning_figure
from ppl_bandits.reproduce import tuning_tasks
from ppl_bandits.tuning import DTTTS, GPO, Rounded, Tuner, halving, maximize, minimize, score_models
from ppl_bandits.tuning.gpo import Tree
from ppl_bandits.tuning.top_two import top_two
from ppl_bandits.tuning.trial_log import TrialLog
from tests.checks import SIGMAS, assert_share

METHODS = ["d-ttts", "h-ttts", "hyperband", "isha", "random", "gpo"]
LINE, EIGHT = {"x": stats.uniform()}, {"x": list(range(8))}


def noisy(sd, scale=1, seed=0):
    rng = np.random.default_rng(seed)
    return lambda config: scale * (config["x"] + sd * rng.normal())


def test_a_space_is_a_prior():
    space = {
        "rate": dist.LogUniform(1e-5, 1e-1),
        "layers": dist.DiscreteUniform(1, 4),
        "width": Rounded(dist.LogUniform(10, 1000)),
        "score": ["a", None, print],
        "huge": range(10**12),
    }
    drawn = maximize(lambda _: 0, space, budget=600, method="random", seed=0).history
    assert stats.kstest(drawn["rate"], stats.loguniform(1e-5, 1e-1).cdf).pvalue > 1e-5
    assert set(drawn["layers"]) == {1, 2, 3, 4} and drawn["width"].dtype == int
    assert_share(drawn["width"] < 100, 0.5)
    assert_share(drawn["param_score"] == "a", 1 / 3)


@pytest.mark.parametrize(
    ("reservoir", "cap", "expected", "error"),
    [("Beta(1, 1)", None, 0.0442, 0.0032), ("Beta(1, 3)", "auto", 0.2579, 0.0084)],
)
def test_regret_on_a_reservoir_agrees_with_an_independent_loop(reservoir, cap, expected, error):
    method = DTTTS(model="binarized", cap=cap)
    regrets = [tuning_tasks.reservoir_regret(reservoir, method, 384, seed) for seed in range(20)]
    assert abs(np.mean(regrets) - expected) < 4 * np.hypot(error, stats.sem(regrets))


def test_the_pseudo_arm_draws_as_many_configurations_as_an_independent_loop():
    def count(cap, seed):
        rng, method = np.random.default_rng(seed), DTTTS(model="binarized", cap=cap)
        found = maximize(
            lambda c: rng.random() < c["x"], LINE, budget=384, method=method, seed=seed
        )
        return len(found.configs)

    counts = [count(None, seed) for seed in range(10)]
    assert abs(np.mean(counts) - 161) < SIGMAS * stats.sem(counts)
    assert count("auto", 0) == 64


@pytest.mark.parametrize("kind", ["beta", "normal"])
def test_the_challenger_has_its_law_even_when_the_leader_is_clear(kind):
    trial_log = TrialLog(1)
    belief = (
        score_models.Binarized(trial_log, 0) if kind == "beta" else score_models.Pooled(trial_log)
    )
    for arm, (wins, pulls) in enumerate([(90, 100), (30, 50), (3, 8), (65, 100)]):
        for score in np.arange(pulls) < wins:
            belief.learn(number := trial_log.open(arm), score)
            trial_log.close(number, score)
    tallies, rng = trial_log.tallies, np.random.default_rng(0)
    n, means = tallies["scores"], tallies["mean"]
    pairs = zip(n * means + 1, n - n * means + 1, strict=True)
    laws = [stats.beta(*pair) for pair in pairs]
    if kind == "normal":
        laws = list(map(stats.norm, means, score_models.noise_of(trial_log)[0] / np.sqrt(n)))
    grid = np.linspace(1e-6, 1.5, 3000)
    cdfs = np.array([law.cdf(grid) for law in laws])
    best = [
        integrate.trapezoid(laws[i].pdf(grid) * np.delete(cdfs, i, 0).prod(0)) for i in (1, 2, 3)
    ]
    law = belief.law(rng, np.arange(4), 0)
    chosen = np.array([top_two(rng, law, 0.3) for _ in range(800)])
    assert_share(chosen == 0, 0.3)
    for arm, chance in enumerate(best, 1):
        assert_share(chosen == arm, 0.7 * chance / sum(best))


def test_the_schedules_are_the_published_ones():
    assert [halving.most_to_halve(budget) for budget in (1, 24, 383, 384, 896)] == [
        1,
        8,
        63,
        64,
        128,
    ]
    # Li et al.'s table for R = 81, with each rung's evaluations added to those before.
    first, *others = halving.hyperband_brackets(1581, 3)
    assert first == [(81, 1), (27, 2), (9, 6), (3, 18), (1, 54)]
    assert [bracket[0] for bracket in others] == [(34, 3), (15, 9), (8, 27), (5, 81)]
    found = maximize(noisy(0), LINE, budget=24, method="isha", seed=0).configs
    assert found["evaluations"].tolist() == [7, 7, 3, 3, 1, 1, 1, 1]
    assert found["x"].is_monotonic_decreasing


def test_the_tree_closes_in_on_a_maximum():
    tree, rng = Tree(1, 1, 0.5, 0.01, 300, np.random.default_rng(0)), np.random.default_rng(1)
    for _ in range(300):
        cell = tree.choose(1)
        tree.record(cell, 0.005 * rng.normal() - abs(cell.centre[0] - 0.3))
    assert abs(cell.centre[0] - 0.3) < 0.02


@given(
    st.sampled_from(METHODS),
    st.integers(1, 90),
    st.integers(1, 6),
    st.booleans(),
    st.integers(0, 99),
)
def test_no_method_exceeds_its_budget_or_recommends_a_failure(
    method, budget, workers, finite, seed
):
    budget, rng = budget + 22 * (method == "gpo"), np.random.default_rng(seed)
    tuner = Tuner(EIGHT if finite else LINE, budget=budget, method=method, seed=seed)
    running, calls = [], 0
    while True:
        while len(running) < workers and (trial := tuner.ask()):
            running.append(trial)
        if not running:
            break
        trial, calls = running.pop(rng.integers(len(running))), calls + 1
        x = trial.config["x"]
        tuner.tell(trial, math.nan if 0.8 < x <= 1 else rng.normal() - (x - 1) ** 2)
    assert calls == budget if method in ("d-ttts", "random") else 0 < calls <= budget
    if len(tuner._trial_log.contenders):
        found = tuner.result()
        assert len(found.history) == calls and not 0.8 < found.best_config["x"] <= 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("failure", [lambda: math.nan, lambda: 1 / 0], ids=["nan", "raises"])
def test_a_failed_configuration_never_wins(method, failure):
    def objective(config):
        return failure() if config["x"] == 6 else -abs(config["x"] - 5.9)

    with pytest.warns(UserWarning, match="evaluations failed, the first with"):
        found = maximize(objective, EIGHT, budget=200, method=method, seed=0)
    by_x = found.configs.set_index("x")
    assert found.best_config == {"x": 5} or method == "gpo"
    assert found.best_config != {"x": 6} and by_x.loc[6, "status"] == "failed"
    others = by_x.drop(6)
    assert (others["status"] == "ok").all()
    assert others["mean"].tolist() == pytest.approx(-abs(others.index - 5.9))


def test_when_everything_fails_the_cause_is_raised():
    with pytest.raises(RuntimeError, match="every configuration failed.*KeyError: 'y'") as caught:
        maximize(lambda config: config["y"], EIGHT, budget=5)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("method", ["d-ttts", "gpo"])
def test_neither_scale_nor_direction_matters(method):
    options = {"budget": 150, "method": method, "seed": 0}
    plain = maximize(noisy(0.1), LINE, **options)
    for scale in (2.0**-60, 2.0**60):
        scaled = minimize(noisy(0.1, -scale), LINE, **options)
        assert scaled.history["x"].equals(plain.history["x"])
        assert scaled.best_score == -scale * plain.best_score


def test_the_default_repeats_under_noise_and_moves_on_without():
    def regrets(method):
        runs = (
            maximize(noisy(0.3, seed=s), LINE, budget=100, method=method, seed=s) for s in range(40)
        )
        return [1 - found.best_config["x"] for found in runs]

    assert stats.ttest_ind(regrets("d-ttts"), regrets("random"), alternative="less").pvalue < 0.01
    assert len(maximize(noisy(0), LINE, budget=100, seed=0).configs) > 85


def test_guidance_finds_a_corner_that_blind_draws_miss():
    space = {"x": stats.uniform(), "y": stats.loguniform(1e-6, 1), "kind": list("abcd")}

    def loss(config):
        return config["x"] - np.log10(config["y"]) / 6 + (config["kind"] != "c")

    guided, blind = (
        [
            minimize(loss, space, budget=60, method=DTTTS(guided=g), seed=s).best_score
            for s in range(20)
        ]
        for g in (None, False)
    )
    assert stats.ttest_ind(guided, blind, alternative="less").pvalue < 0.001


def test_a_model_of_the_scores_is_used():
    rng, method = np.random.default_rng(0), DTTTS(model=pb.families.Poisson(1, 0.01), cap=8)
    found = minimize(
        lambda c: rng.poisson(20 + 8 * c["x"]), EIGHT, budget=80, method=method, seed=0
    )
    assert found.best_config == {"x": 0} and found.configs["evaluations"].iloc[0] > 20
    with pytest.raises(ValueError, match="outside the support"):
        minimize(lambda _: -1, EIGHT, budget=80, method=method)


def test_workers_run_at_once():
    barrier = threading.Barrier(4, timeout=20)
    found = maximize(lambda c: barrier.wait() * 0 + c["x"], EIGHT, budget=24, workers=4, seed=0)
    assert (found.history["status"] == "ok").all()


@pytest.mark.parametrize("method", [*METHODS, DTTTS(model="binarized")], ids=str)
def test_an_interrupted_search_keeps_its_results_and_resumes_as_if_unbroken(tmp_path, method):
    calls = []

    def objective(config):
        calls.append(config)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return config["x"] * (1 + math.sin(len(calls))) / 2

    options, stop = {"budget": 70, "method": method}, 0
    whole = maximize(objective, LINE, **options, seed=3)
    calls, stop, path = [], 31, tmp_path / "search.jsonl"
    with pytest.warns(UserWarning, match="Interrupted after 30"):
        part = maximize(objective, LINE, **options, seed=3, path=path)
    assert part.interrupted and part.history[:30].equals(whole.history[:30])
    path.write_bytes(path.read_bytes() + b'{"tell": 30, "sco')
    calls, stop = calls[:30], 0
    resumed = maximize(objective, LINE, **options, path=path)
    pandas.testing.assert_frame_equal(resumed.history, whole.history)
    assert resumed.best_config == whole.best_config and not resumed.interrupted
    assert maximize(lambda _: 1 / 0, LINE, **options, path=path).configs.equals(whole.configs)


def test_a_search_in_format_1_opens_whole_and_can_be_extended(tmp_path):
    path = tmp_path / "search.jsonl"
    path.write_bytes((Path(__file__).parents[1] / "released" / "search_1.jsonl").read_bytes())
    space = {"x": dist.Uniform(0, 1), "kind": ["a", None]}
    with pytest.warns(UserWarning, match="1 of 6 evaluations failed"):
        history = maximize(lambda _: 9, space, budget=6, path=path).history
    np.testing.assert_array_equal(history["score"], [1, np.nan, 3, 9, 9, 9])


@pytest.mark.parametrize(
    ("damage", "options", "cause"),
    [
        (str, {"space": {"x": stats.uniform(0, 2)}}, "whose space is"),
        (str, {"direction": "minimize"}, "whose direction is maximize"),
        (str, {"budget": 3}, "whose budget is 9"),
        (lambda text: "a,b\n1,2\n", {}, "not a saved search"),
        (lambda text: "precious", {}, "not a saved search"),
        (lambda text: text.replace('"version": 1', '"version": 2'), {}, "Upgrade"),
        (lambda text: text.replace('"ask": 1', '"ask": 0'), {}, "damaged at line 4"),
    ],
)
def test_another_search_or_a_damaged_file_is_refused_and_left_alone(
    tmp_path, damage, options, cause
):
    path = tmp_path / "search.jsonl"
    maximize(noisy(1), LINE, budget=9, path=path)
    path.write_text(text := damage(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        Tuner(**{"space": LINE, "budget": 9, "path": path} | options)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Tuner({"x": (0, 1)}, budget=9), "'x' must be a distribution"),
        (lambda: Tuner({"x": dist.Normal(np.zeros(2))}, budget=9), "must draw one number"),
        (lambda: Tuner({}, budget=9), "A space is a dict"),
        (lambda: Tuner(LINE, budget=10**6), "at most 100,000"),
        (lambda: Tuner(LINE, budget=9, method="tpe"), "method must be one of"),
        (lambda: Tuner(LINE, budget=5, method=GPO()), "Raise the budget"),
        (lambda: Tuner(LINE, budget=9).tell(0, 1), "not waiting for a score"),
        (lambda: maximize(lambda _: None, LINE, budget=9), "must be one number"),
        (lambda: maximize(lambda _: 2, LINE, budget=9, method=DTTTS(model="binarized")), "0 to 1"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_the_bar_and_the_plot(capsys):
    found = maximize(noisy(0.1), LINE, budget=40, seed=0, progress=True)
    assert "100%" in capsys.readouterr().err
    figure = found.plot()
    assert np.mean(figure.axes[0].lines[1].get_ydata()) == pytest.approx(found.best_score)
    pyplot.close(figure)


def test_reproduce_tuning(run, tmp_path, monkeypatch):
    small = [
        study._replace(budgets=(b,))
        for study, b in zip(tuning_figure.STUDIES, (9, 30, 3), strict=True)
    ]
    monkeypatch.setattr(tuning_figure, "STUDIES", small)
    assert run("reproduce", "tuning", "--out", tmp_path, "--runs", 1)[0] == 0
    table = pandas.read_csv(tmp_path / "tuning.csv")
    assert table["problem"].nunique() == 10 and table["mean"].between(0, 1).all()
    assert (tmp_path / "tuning.png").exists()
