"""`pb.diagnose`: it passes right draws, fails wrong ones, and says why."""

import json

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.diagnostics import measures, nuts, verdict
from tests import broken
from tests.checks import SIGMAS, assert_follows
from tests.samplers.test_hard_posteriors import log_spread_law, schools

GAUSSIAN = pb.families.Gaussian()
REWARDS = np.random.default_rng(0).normal(size=100_000)


def with_rows(agent, rows=50):
    for arm in agent.arms:
        agent.update_batch([arm] * rows, REWARDS[:rows])
    return agent


def judged(**faults):
    return pb.diagnose(with_rows(broken.agent(**faults)), reference=GAUSSIAN, seed=0)


def test_a_right_sampler_is_at_the_floor():
    report = judged()
    assert report and report.status == "pass" and not report.findings
    assert (report.table["wasserstein"] < 2.5 * report.table["floor"]).all()
    assert report.table["floor"].between(0.02, 0.05).all()


@pytest.mark.parametrize(
    ("fault", "problem", "column", "expected"),
    [
        ({"shift": 0.5}, "biased", "bias", 0.5),
        ({"shift": 0.5}, "biased", "wasserstein", 0.5),
        ({"shift": 0.5}, "biased", "ks", 2 * stats.norm.cdf(0.25) - 1),
        ({"shift": 0.5}, "biased", "chance_error", stats.norm.cdf(0.5 / 2**0.5) - 0.5),
        ({"width": 1.5}, "too wide", "sd_ratio", 1.5),
        ({"width": 0.7}, "too narrow", "sd_ratio", 0.7),
        ({"memory": 1.0}, "stuck", "sd_ratio", 0),
        # The rank correlation of a bivariate normal.
        ({"memory": 0.5}, "slow", "autocorrelation", 6 / np.pi * np.arcsin(0.25)),
        ({"lag": 3.0}, "stale", "sd_ratio", 1),
    ],
)
def test_a_broken_arm_fails_and_is_measured(fault, problem, column, expected):
    report = judged(**{name: [value, broken.FAULTS[name]] for name, value in fault.items()})
    assert not report and report.status == "fail"
    row = report.table.loc[0, "value"]
    assert row["problem"] == problem
    assert row[column] == pytest.approx(expected, abs=SIGMAS * np.sqrt(1 / 5000 + 1 / 10_000))
    assert report.table.loc[(1, "mean"), "ok"]
    assert report.findings[0].startswith(problem.capitalize()) and "arm 0" in report.findings[0]
    assert 'sampler="sgld"' in report.findings[-2]


def test_draws_that_are_not_finite_fail_and_can_be_shown(tmp_path):
    report = judged(memory=[2.0, 0.0])
    assert report.table.loc[(0, "value"), "problem"] == "not finite"
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["status"] == "fail"
    report.to_html(tmp_path / "report.html")


def test_the_papers_sgld_passes_at_100_rows_and_fails_at_100_000():
    agent = pb.Agent(GAUSSIAN, 1, sampler=pb.samplers.PaperSGLD(output_noise=False), seed=0)
    reports = []
    for rows in (REWARDS[:100], REWARDS[100:]):
        agent.update_batch([0] * len(rows), rows)
        reports.append(pb.diagnose(agent, draws=1000, seed=0))
    assert [report.ok for report in reports] == [True, False]
    predicted = np.sqrt(1 + 100_000 / 2048)
    assert reports[1].table["sd_ratio"].iloc[0] == pytest.approx(predicted, rel=SIGMAS / 2000**0.5)
    assert "minibatch noise" in reports[1].findings[-1]


def test_gamma_tempers_the_reference_and_looking_changes_no_decision():
    looked, left = (
        with_rows(pb.Agent(GAUSSIAN, 2, sampler=pb.samplers.Exact(gamma=[1, 0.2]), seed=0))
        for _ in range(2)
    )
    report = pb.diagnose(looked, draws=1000, seed=0)
    assert report.ok and "gamma" in report.findings[0]
    law = stats.norm(REWARDS[:50].sum() / 51, (0.2 * 51) ** -0.5)
    assert_follows(report.tree["reference"]["value"].values[..., 1].ravel(), law)
    assert [looked.select() for _ in range(50)] == [left.select() for _ in range(50)]


def test_heavy_tails_are_left_to_kolmogorov_smirnov():
    agent = pb.Agent(pb.families.NormalInverseGamma(shape=1), 1, sampler="exact")
    table = pb.diagnose(agent, seed=0).table
    assert table.loc[(0, "variance"), "heavy_tails"] and table["ok"].all()
    row = next(table.loc[[(0, "variance")]].itertuples())
    assert verdict.problem(row._replace(wasserstein=50.0)) == ""
    assert verdict.problem(row._replace(ks=0.1)) != ""


def regression(context, reward, two_modes):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
    numpyro.sample("reward", dist.Normal(context @ jnp.where(two_modes, w**2, w), 1), obs=reward)


X = np.random.default_rng(1).normal(size=(60, 2))
Y = X @ [2.0, 1.0] + REWARDS[:60]


def regression_report(two_modes):
    agent = pb.Agent(
        regression, 1, sampler="laplace", arm_params={"two_modes": [two_modes]}, seed=0
    )
    agent.update_batch([0] * 120, np.tile(Y, 2), np.tile(X, (2, 1)))
    return pb.diagnose(agent, draws=1000, seed=0)


def test_nuts_agrees_with_the_closed_form_at_a_recorded_context():
    report = regression_report(False)
    assert report.ok and "NUTS" in report.verdict and "recorded rows" in report.findings[-1]
    covariance = np.linalg.inv(np.eye(2) + 2 * X.T @ X)
    law = stats.norm(X[-1] @ covariance @ (2 * X.T @ Y), np.sqrt(X[-1] @ covariance @ X[-1]))
    assert_follows(report.tree["reference"]["value"].values.ravel(), law, correlation=0.4)
    assert (0, "(all parameters)") in report.table.index


def test_an_unreliable_reference_never_passes():
    report = regression_report(True)
    assert report.status == "inconclusive" and not report.ok
    assert "chains disagree" in report.findings[0]


def test_divergences_of_nuts_are_counted_and_doubted(monkeypatch):
    # Steps that aim at so few acceptances overshoot even a normal posterior.
    for effort in ("USUAL", "_CAREFUL"):
        monkeypatch.setattr(nuts, effort, nuts.Effort(0.001, 1))
    report = regression_report(False)
    assert report.status == "inconclusive" and "diverged" in report.findings[0]


def test_the_sliced_distance_sees_a_correlation_that_marginals_miss():
    rng = np.random.default_rng(0)
    right, again = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], (2, 1, 5000))
    apart = rng.normal(size=(1, 5000, 2))
    assert measures.distances(rng, apart, right, np.full(2, 5000), 2)["wasserstein"].max() < 0.1
    assert measures.sliced_distances(rng, apart, right, 5000, 2)["wasserstein"] > 0.5
    assert measures.sliced_distances(rng, again, right, 5000, 2)["wasserstein"] < 0.1


@given(st.floats(-5, 5), st.floats(1e-3, 1e3), st.floats(-100, 100), st.floats(1, 8))
def test_a_pure_shift_is_its_own_distance_in_any_units(shift, unit, origin, p):
    sample = REWARDS[:200].reshape(1, -1, 1)
    pair = (origin + unit * x for x in (sample + shift * sample.std(), sample))
    found = measures.distances(np.random.default_rng(0), *pair, np.array([200]), p)
    assert found["wasserstein"] == pytest.approx(abs(shift), abs=1e-6)
    assert found["bias"] == pytest.approx(shift, abs=1e-6)


FIRST_FOUR = jax.jit(lambda rows: rows.take(jnp.arange(4)))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(1, 9)), max_size=60))
def test_collapsing_rows_keeps_each_arms_totals(rows):
    agent = pb.Agent(pb.families.Poisson(), 3, sampler="exact")
    arms, rewards, counts = np.array(rows, int).reshape(-1, 3).T
    agent.update_batch(arms, rewards, counts=counts)
    for arm, view in enumerate(nuts.distinct_rows(agent._now.bandit.history)):
        data, weights = FIRST_FOUR(view)
        expected = np.bincount(rewards[arms == arm], counts[arms == arm], 4)
        assert np.bincount(np.asarray(data["reward"], int), weights, 4).tolist() == list(expected)


def test_labels_stay_text_and_arviz_opens_the_draws(tmp_path):
    labels = ["<script>x</script>", r"$\bad_$"]
    agent = with_rows(broken.agent(labels, shift=1.0))
    report = pb.diagnose(agent, reference=GAUSSIAN, seed=0)
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert (
        "<script>" not in page and "&lt;script&gt;" in page and "http" not in page.split("<img")[0]
    )
    assert "FAIL" in str(report) and labels[1] in str(report)
    report.tree.to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    tree = xarray.open_datatree(tmp_path / "draws.nc")
    assert tree.attrs["status"] == "fail"
    means = arviz.summary(tree, var_names=["value"], kind="stats", round_to="none")["mean"]
    assert means.tolist() == pytest.approx([(REWARDS[:50].sum() + 51**0.5) / 51] * 2, abs=0.01)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reference": "exakt"}, "reference must be"),
        ({"reference": pb.families.Bernoulli()}, "does not suit this agent.*support"),
        ({"draws": 10}, "at least 1000"),
        ({"draws": 10**9}, "at most 12,500,000 draws"),
        ({"p": 0}, "p must be"),
        ({"context": [1.0]}, "no argument named 'context'"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        pb.diagnose(with_rows(broken.agent()), **options)


def test_a_missing_tail_is_found_where_the_bulk_agrees():
    class Clipped(broken.Faulty):
        def draw(self, key, state, target, rows):
            state, z, info = super().draw(key, state, target, rows)
            centre = state[0] / (1 + rows.total)
            is_far = (z - centre) * jnp.sqrt(1 + rows.total) < -1.9
            return state, jnp.where(is_far, centre + (z - centre) * 0.6, z), info

    agent = pb.Agent(GAUSSIAN, 1, sampler="exact")
    row = next(pb.diagnose(with_rows(agent), seed=0).table.itertuples())
    assert verdict.problem(row) == "" and abs(np.log(row.tail_ratio)) < 4 * row.tail_error
    params = {name: [value] for name, value in broken.FAULTS.items()}
    agent = with_rows(pb.Agent(broken.model, 1, sampler=Clipped(), arm_params=params, seed=0))
    report = pb.diagnose(agent, reference=GAUSSIAN, draws=20_000, seed=0)
    assert set(report.table["problem"]) == {"wrong tails"}


def test_a_reference_that_diverges_gives_no_pass_unless_centring_mends_it():
    def walled(reward):
        high = numpyro.sample("high", dist.LogNormal(0, 1))
        numpyro.sample("reward", dist.Uniform(0, high), obs=reward)

    y, noise = np.random.default_rng(0).normal(4, 12, 8), np.full(8, 12.0)
    centred = pb.Agent(schools("centred"), 8, seed=0)
    centred.update_batch(range(8), y, noise)
    report = pb.diagnose(centred, draws=2000, seed=0)
    assert report.ok and not report.tree["reference_stats"]["diverging"].any()
    spread = report.tree["reference"]["spread"].values.ravel()
    assert_follows(np.log(spread), log_spread_law(y, noise), 0.2)

    hidden = pb.Agent(walled, 1, sampler=pb.samplers.SGLD(max_gradients=256), seed=0)
    hidden.update(0, 0.6)
    report = pb.diagnose(hidden, draws=1000, seed=0)
    assert report.status == "inconclusive" and "diverged" in report.findings[0]
    assert not any("centred" in finding for finding in report.findings)
