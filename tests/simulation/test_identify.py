"""`pb.identify`, and the commands that plot its results."""

import numpy as np
import pandas
import pytest
import xarray
from matplotlib.image import imread
from scipy import stats

import ppl_bandits as pb
from benchmarks.instances import STOPPING_TIMES, problem
from ppl_bandits.reproduce import best_arm as best_arm_figure
from ppl_bandits.simulation import identify
from ppl_bandits.simulation.compiled import queue

HEURISTIC = {"delta": 0.01, "threshold": "heuristic"}


def assert_near_reference(times, *case):
    mean, error = STOPPING_TIMES[case]
    assert abs(times.mean() - mean) < 4 * np.sqrt(error**2 + times.var() / len(times))


@pytest.mark.parametrize(
    "case",
    [
        ("shang_mu1", "gaussian", 0.01, "t3c, adaptive"),
        ("shang_mu2", "bernoulli", 0.01, "round-robin"),
        ("hard_d2_pi6_c2", "linear", 0.01, "lingape"),
        ("hard_d2_pi6_c2", "linear", 0.01, "lingame"),
    ],
    ids=lambda case: case[3],
)
def test_stopping_times_agree_with_an_independent_implementation(case):
    result = pb.identify(*problem(*case[:2], case[3]), runs=300, **HEURISTIC)
    assert_near_reference(result.stopping_time.values, *case)
    assert result.stopped.all() and result.guarantee == "unproven"
    assert (result.pulls.sum("arm") == result.stopping_time).all()
    assert stats.binom.sf((~result.correct).sum() - 1, 300, 0.01) > 1e-5


def test_reproduce_linear_shows_the_greedy_rule_pulling_the_arm_that_informs(
    run, tmp_path, monkeypatch
):
    monkeypatch.setitem(best_arm_figure.POLICIES, "linear", {"l-t3c-greedy": "Greedy"})
    assert run("reproduce", "linear", "--out", tmp_path, "--runs", 200)[0] == 0
    runs = xarray.open_datatree(tmp_path / "linear.nc")["angle_pi_6"].sel(policy="Greedy")
    assert_near_reference(
        runs["stopping_time"].values, "hard_d2_pi6_c1", "linear", 0.01, "l-t3c-greedy"
    )
    assert runs["pulls"].sum("run").argmax("arm") == runs["optimal_weight"].argmax("arm") == 1
    row = pandas.read_csv(tmp_path / "linear.csv", index_col=[0, 1]).loc["angle pi/6", "Greedy"]
    assert row.stopping_time == pytest.approx(runs["stopping_time"].mean().item())
    assert row.lower_bound == pytest.approx(44.7846 * 0.98 * np.log(99), rel=1e-5)
    assert imread(tmp_path / "linear.png").std() > 0


def agent(policy="eb-tci", model=None):
    return pb.Agent(model or pb.families.Gaussian(), list("abc"), sampler="exact", policy=policy)


def test_tied_arms_are_reported_unfinished_unless_there_is_an_epsilon(monkeypatch):
    tied = pb.envs.Gaussian([0.5, 0.5, 0])
    monkeypatch.setattr(identify, "DEFAULT_MAX_ROUNDS", 1000)
    with pytest.warns(RuntimeWarning, match="runs had not stopped after 1,000 rounds"):
        result = pb.identify(agent(), tied, delta=0.1, runs=100)
    assert result.stopped.mean() <= 0.1 and result.guarantee == "proven"
    assert (result.stopping_time[~result.stopped] == 1000).all()

    # The third arm is beaten only if the policy, too, knows that the first two may stay tied.
    result = pb.identify(agent(), tied, epsilon=0.3, runs=100, max_rounds=20_000, look_every=50)
    assert result.stopped.all() and result.correct.all()
    assert set(result.answer.values) == {"a", "b"} and not (result.stopping_time % 50).any()
    estimate = pb.theory.characteristic_time(tied.means, epsilon=0.3, beta=0.5).samples()
    # Whichever tied arm is lucky leads by more than the gap of 0 that the estimate assumes.
    assert estimate / 2 < result.stopping_time.mean() < estimate


def test_a_run_depends_on_its_seed_alone_and_long_runs_finish_by_themselves(monkeypatch):
    trained, env = agent(), pb.envs.Gaussian([0.3, 0, -1])
    trained.update_batch(["c"], [-1.0], counts=[1000])
    together = pb.identify(trained, env, runs=100)
    assert (together.pulls.sel(arm="c") < 10).all()

    widths, advance = [], queue._Queue._advance
    monkeypatch.setattr(queue, "_EXACT", queue._EXACT._replace(compiling=0))
    monkeypatch.setattr(
        queue._Queue, "_advance", lambda *given: widths.append(len(given[2])) or advance(*given)
    )
    apart = pb.identify(trained, env, runs=80)
    assert set(widths) == {1, queue._EXACT.width}
    # The two programs may round differently, which can part a rare run from its twin.
    assert (apart.stopping_time == together.stopping_time[:80]).mean() > 0.9
    assert (pb.identify(trained, env, runs=80, seed=1).stopping_time != apart.stopping_time).any()


def test_sequential_halving_errs_as_often_as_a_numpy_version():
    means, rng = np.array([0.3, 0.1, 0]), np.random.default_rng(0)
    result = pb.identify(
        agent("sequential-halving"), pb.envs.Gaussian(means), budget=120, runs=2000
    )
    assert (np.sort(result.pulls) == [20, 50, 50]).all() and result.stopped.all()
    first, second = (rng.normal(n * means, n**0.5, (10**6, 3)) for n in (20, 30))
    totals = np.where(first > first.min(axis=1, keepdims=True), first + second, -np.inf)
    law = np.bincount(totals.argmax(axis=1)) / 10**6
    answers = [(result.answer == arm).sum() for arm in "abc"]
    assert stats.chisquare(answers, 2000 * law).pvalue > 1e-5
    assert result.simple_regret.mean() == pytest.approx(np.dot(answers, 0.3 - means) / 2000)


def test_a_model_with_no_closed_form_stops_about_when_a_known_noise_would():
    env = pb.envs.Gaussian([0.5, 0.1, -0.5])
    unknown = agent(pb.policies.T3C(beta="adaptive"), pb.families.NormalInverseGamma())
    result = pb.identify(unknown, env, runs=100, max_rounds=1010)
    assert result.guarantee == "approximate" and result.correct.mean() >= 0.95
    assert ((result.stopping_time % 25 == 0) | (result.stopping_time == 1010)).all()
    estimate = pb.theory.characteristic_time(env.means).samples(threshold="approximate")
    # The third arm has some twenty pulls, and Student's law asks about twice the evidence of those.
    assert estimate < result.stopping_time.mean() < 1.5 * estimate
    assert result.pulls.sel(arm="c").sum() < 0.15 * result.pulls.sum()


class Wild(pb.envs.Gaussian):
    def reward(self, key, world, now, arm):
        return np.nan


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        ("t3c", {"delta": 0.1, "budget": 10}, "takes no delta"),
        ("t3c", {"delta": 1.5}, "delta is"),
        ("t3c", {"runs": 0}, "runs must be"),
        ("t3c", {"look_every": 0}, "look_every must be"),
        ("t3c", {"max_rounds": 2**31}, "at most 1,073,741,824 observations"),
        ("t3c", {"runs": 10**9}, "the limit is 8 GiB"),
        ("sequential-halving", {"budget": 5}, "at least 6 for 3 arms"),
        ("successive-rejects", {}, "needs a budget"),
        ("round-robin", {"env": Wild([0, 0, 0])}, "In run 0, by round .* outside the support"),
    ],
)
def test_refusals(policy, options, cause):
    with pytest.raises(ValueError, match=cause):
        pb.identify(agent(policy), **{"env": pb.envs.Gaussian([1, 0, 0])} | options)
