"""Calibration, concentration, the paper's constants, and `pb.compare`."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from models import log_concave, outliers, waiting_times
from ppl_bandits._utils._streams import Stream
from ppl_bandits.diagnostics import concentration_study, sbc, worlds
from tests import broken
from tests.checks import SIGMAS
from tests.released.checks import assert_has

GAUSSIAN = pb.families.Gaussian()


@pytest.fixture
def one_world(monkeypatch):
    """Faults change no reward, so their studies can share a world and its compiled code."""

    def shared(agent, env, params, stream):
        setup, bandit, world = worlds.own_world(agent, env, params, stream)
        return setup, bandit, WORLDS.setdefault(agent._now.setup.model, world)

    monkeypatch.setattr(sbc, "own_world", shared)
    monkeypatch.setattr(concentration_study, "own_world", shared)


WORLDS = {}


def test_calibration_passes_right_draws_and_arviz_draws_them(one_world):
    report = pb.diagnostics.calibration(broken.agent(), horizon=20)
    assert report.ok and list(report.table.index) == ["value", "mean", "log likelihood"]
    assert stats.kstest(report.tree["prior_sbc"]["mean"].values[0], "uniform").pvalue > 1e-3
    assert {axes.get_title() for axes in report.plot().axes} == set(report.table.index)


@pytest.mark.parametrize(
    ("fault", "quantity", "problem"),
    [
        ({"shift": 0.5}, "mean", "biased"),
        ({"width": 1.5}, "mean", "too wide"),
        ({"width": 0.7}, "mean", "too narrow"),
        ({"heed": 0.0}, "log likelihood", "wrong fit"),
    ],
)
def test_calibration_fails_wrong_draws(one_world, fault, quantity, problem):
    report = pb.diagnostics.calibration(broken.agent(**fault), horizon=20)
    assert not report.ok and report.table.loc[quantity, "problem"] == problem


def test_calibration_fails_a_chain_that_barely_moves(one_world):
    report = pb.diagnostics.calibration(broken.agent(memory=0.999), horizon=20)
    # All runs start from the agent's one position, so this can look like a bias too.
    assert not report.ok and report.table.loc["mean", "problem"] in ("too narrow", "biased")


def test_studies_refuse_a_model_that_they_cannot_draw_from():
    def tilted(reward):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.factor("tilt", mean)
        numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)

    for model, cause in ((tilted, "prior has a factor"), (waiting_times.model, "still_open")):
        with pytest.raises(pb.ModelError, match=cause):
            pb.diagnostics.calibration(pb.Agent(model, 2, sampler="sgld-paper"))


def test_concentration_of_exact_draws_matches_closed_forms():
    agent, runs = pb.Agent(GAUSSIAN, 2, sampler="exact"), 40
    options = {"params": {"mean": [0.0, 2.0]}, "sizes": [100, 1000], "gammas": [1, 0.1]}
    report = pb.diagnostics.concentration(agent, runs=runs, **options)
    last, study, trials = report.table.loc[1000], report.tree["study"], 2 * runs
    assert report.ok and abs(last["rate"] + 0.5) < SIGMAS * last["rate_se"] < 0.15
    assert last["coverage"] == pytest.approx(0.9, abs=SIGMAS * 0.3 / trials**0.5)
    assert last[["warm_offset", "cold_offset"]].tolist() == pytest.approx(
        [1, 1], abs=SIGMAS / (2 * trials) ** 0.5
    )
    # Here m = L = kappa = 1, and ln B is half the true mean's square.
    log_b, confidence = np.array([0, 2]), np.log(10)
    expected = {
        "theorem_1": 2 * np.e * (1 + log_b + 40 * confidence),
        "lemma_3": 36 * np.e * (1 + log_b + 2 * (20 + 1 / 18) * confidence),
        "theorem_3": 8 * (1 + log_b + 80),
    }
    for name, square in expected.items():
        assert study[name].sel(size=1000)[0].values == pytest.approx((square / 1000) ** 0.5, 1e-4)
    # The chance of optimism is Phi(sqrt(gamma) Z), for a standard normal Z.
    chances = study["optimistic"].sel(size=1000, gamma=0.1).values.ravel()
    assert stats.kstest(stats.norm.ppf(chances) / 0.1**0.5, "norm").pvalue > 1e-3
    assert last["inverse_chance_1"] > last["inverse_chance_0.1"] > 1.8
    assert len(report.plot().axes) == 6
    assert_has(report.table, "to_truth radius rate value_rate rate_se value_rate_se coverage")
    assert_has(report.table, "to_posterior floor to_posterior_unscaled theorem_1 lemma_3 theorem_3")
    assert_has(report.table, "warm_offset cold_offset warm_seconds cold_seconds")
    assert_has(report.table, "optimistic_0.1 inverse_chance_0.1")


@pytest.mark.parametrize(
    ("fault", "finding"), [({"heed": 0.0}, "own at -0."), ({"width": 0.3}, "miss the truth")]
)
def test_concentration_fails_wrong_draws(one_world, fault, finding):
    report = pb.diagnostics.concentration(
        broken.agent(**fault), sizes=[20, 200], gammas=[1], runs=8
    )
    assert report.status == "fail"
    assert finding in str(report.findings) and "far from the posterior" in str(report.findings)


def test_the_constants_of_a_log_concave_model_are_found():
    agent = pb.Agent(log_concave.model, 1, sampler="sgld-paper", example=log_concave.example)
    report = pb.diagnostics.curvature(agent)
    least = 1 - 0.7**2
    assert report.ok
    found = report.table.loc[0, ["m", "L", "nu", "kappa"]].tolist()
    assert found == pytest.approx([least, 1, least, 1 / least], rel=0.01)
    assert_has(report.table, "typical_kappa")


@pytest.mark.parametrize(
    ("model", "causes"),
    [(outliers.model, ["no m", "no L"]), (pb.families.Bernoulli(), ["no m", "discrete", "linear"])],
)
def test_failed_assumptions_are_stated(model, causes):
    report = pb.diagnostics.curvature(pb.Agent(model, 1, sampler="sgld-paper"))
    assert not report.ok and "assumptions fail" in report.verdict
    assert all(cause in str(report.findings) for cause in causes)
    assert report.table["kappa"].isna().all()


def test_contexts_are_resampled_from_the_agents_rows():
    agent = pb.Agent(pb.families.LinearGaussian(), 1, sampler="exact")
    with pytest.raises(ValueError, match="Pass an environment"):
        pb.diagnostics.curvature(agent)
    agent.update_batch([0, 0], [1.0, 2.0], [[3.0, 0.0], [0.0, 1.0]])
    *_, world = worlds.own_world(agent, None, None, Stream(0))
    seen = {
        tuple(np.asarray(world._request(jnp.array([0, i], "u4"))["context"])) for i in range(12)
    }
    assert seen == {(3, 0), (0, 1)}


class Pessimist:
    def init(self, key, target):
        return None

    def observe(self, key, state, target, rows, new):
        return None

    def draw(self, key, state, target, rows):
        return None, jnp.full(1, -1.0 * rows.total), {}


class Crashing(Pessimist):
    def draw(self, key, state, target, rows):
        return None, jnp.full(1, jnp.nan), {}


def test_compare_uses_common_random_numbers_and_judges_the_first_sampler():
    agent, env = pb.Agent(GAUSSIAN, 2, sampler="exact"), pb.envs.Gaussian([0, 1])
    agent.update_batch([0, 1], [0.3, 0.8])
    samplers = {"round robin": Pessimist(), "exact": "exact", "twin": "exact", "nan": Crashing()}
    report = pb.compare(agent, env, samplers=samplers, horizon=100, runs=8, seed=3)
    table = report.table
    assert report.status == "fail" and table["ok"].tolist() == [False, True, True, False]
    assert table.loc["round robin", "regret"] == 50
    assert table.loc["twin", ["excess", "excess_band"]].tolist() == [0, 0]
    alone = pb.simulate(agent, env, horizon=100, runs=8, seed=3).regret
    assert (report.tree["runs"]["regret"].sel(sampler="exact") == alone).all()
    assert table.loc["exact", "regret_band"] == pytest.approx(
        stats.t.ppf(0.975, 7) * stats.sem(alone[:, -1])
    )
    assert "nan stopped" in report.findings[0] and "more regret than exact" in report.findings[1]
    assert table.loc["twin", "seconds_per_decision"] > 0
    assert_has(table, "regret regret_band excess excess_band wasserstein floor ks fidelity")
    assert_has(table, "seconds_per_decision seconds_compiling runs_warned ok")
    assert report.tree["runs"]["regret"].dims == ("sampler", "run", "round")


@pytest.mark.parametrize(
    ("samplers", "cause"),
    [("sgld", "must be a list"), ([], "is empty"), (["sgdl"], "No sampler"), (["exact"], "famil")],
)
def test_compare_refuses_bad_samplers_before_it_simulates(samplers, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        pb.compare(broken.agent(), pb.envs.Gaussian([0, 1]), samplers=samplers, horizon=9, runs=2)
