"""Characteristic times, designs and thresholds, against independently computed values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from benchmarks.instances import DESIGNS, LINEAR, MEANS, TIMES
from ppl_bandits import theory
from ppl_bandits.stopping import thresholds


@pytest.mark.parametrize(("name", "family"), TIMES)
def test_characteristic_times(name, family):
    means = MEANS[name]
    options = {}, {"beta": 0.5}, {"weights": np.ones(len(means))}
    found = [theory.characteristic_time(means, family, **option) for option in options]
    assert [x.time for x in found] == pytest.approx(TIMES[name, family], rel=1e-6)
    assert found[1].weights[np.argmax(means)] == pytest.approx(0.5)


def test_the_weights_of_garivier_and_kaufmann():
    weights = theory.characteristic_time(MEANS["gk_mu1"], "bernoulli").weights
    assert weights == pytest.approx([0.417, 0.390, 0.136, 0.057], abs=6e-4)


@pytest.mark.parametrize(
    ("family", "options", "divergence"),
    [
        ("gaussian", {"noise_sd": [1, 3, 0.5], "epsilon": 0.1}, lambda a, b: (a - b) ** 2 / 2),
        ("poisson", {}, special.kl_div),
        (
            "bernoulli",
            {"epsilon": 0.1},
            lambda a, b: special.kl_div(a, b) + special.kl_div(1 - a, 1 - b),
        ),
    ],
)
def test_other_settings_agree_with_direct_optimisation(family, options, divergence):
    means, epsilon = [0.6, 0.5, 0.0], options.get("epsilon", 0)

    def cost(rival, lead, split):
        weights = np.array([lead, (1 - lead) * split, (1 - lead) * (1 - split)])
        sizes = (weights / np.square(options.get("noise_sd", 1)))[[0, rival]]
        return optimize.minimize_scalar(
            lambda u: sizes @ [divergence(means[0], u), divergence(means[rival], u + epsilon)],
            bounds=(-1 if family == "gaussian" else 0, 0.6),
        ).fun

    def time(lead):
        split = optimize.brentq(lambda x: cost(1, lead, x) - cost(2, lead, x), 1e-3, 1 - 1e-4)
        return 1 / cost(1, lead, split)

    direct = optimize.minimize_scalar(time, bounds=(0.1, 0.9))
    found = theory.characteristic_time(means, family, **options)
    assert found.time == pytest.approx(direct.fun, rel=1e-4)


@pytest.mark.parametrize("name", LINEAR)
def test_linear_times_and_designs(name):
    features, theta = LINEAR[name]
    found = (
        theory.linear_characteristic_time(features, theta).time,
        theory.design(features, "g").value,
        theory.design(features, "xy").value,
        theory.linear_characteristic_time(features, theta, weights=np.ones(len(features))).time,
    )
    assert found == pytest.approx(DESIGNS[name], rel=2e-6)


@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(1, 6))
def test_designs_are_certified_and_obey_kiefer_and_wolfowitz(seed, arms, dim):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(arms, dim)) * rng.lognormal(size=(arms, 1))
    g, xy, rank = theory.design(features), theory.design(features, "xy"), min(arms, dim)
    assert g.lower_bound * (1 - 1e-9) <= rank <= g.value * (1 + 1e-9)
    for solved in (g, xy):
        assert solved.value <= solved.lower_bound * (1 + 1e-5)
    gaps = (features[:, None] - features).reshape(-1, dim)
    inverse = np.linalg.pinv((features.T * xy.weights) @ features, rcond=1e-13)
    assert np.sum(gaps @ inverse * gaps, axis=1).max() == pytest.approx(xy.value, rel=1e-5)


@given(st.lists(st.integers(0, 1000), min_size=4, max_size=4, unique=True), st.floats(0.05, 0.95))
def test_orthogonal_arms_are_independent_and_no_beta_beats_the_optimum(levels, beta):
    means, noise = np.array(levels) / 1000, [1, 2, 0.5, 1]
    best = theory.characteristic_time(means, noise_sd=noise).time
    linear = theory.linear_characteristic_time(np.eye(4), means, noise).time
    assert linear == pytest.approx(best, rel=1e-5)
    best, fixed = (theory.characteristic_time(means, "bernoulli", beta=b) for b in (None, beta))
    share = best.weights[means.argmax()]
    # The bound of Russo (2016).
    worst = max(share / beta, (1 - share) / (1 - beta))
    assert best.time * (1 - 1e-9) <= fixed.time <= best.time * worst * (1 + 1e-9)


@pytest.mark.parametrize(
    ("arms", "delta", "n", "expected"),
    [
        (2, 0.1, 100, [4.026275, 13.950778, 7.600902, 28.342089]),
        (5, 0.01, 1000, [6.673014, 18.845569, 13.592367, 36.659178]),
        (4, 0.01, 2000, [6.757037, 18.786554, 13.997832, 36.783448]),
        (10, 1e-6, 100_000, [16.342273, 30.750006, 28.218808, 52.8717]),
    ],
)
def test_thresholds(arms, delta, n, expected):
    kinds = ("heuristic", None), ("proven", "gaussian"), ("auto", "bernoulli"), ("auto", "poisson")
    found = [thresholds.choose(choice, delta, arms, model).at(n) for choice, model in kinds]
    assert found == pytest.approx(expected, abs=1e-6)


def test_calibration_functions_and_the_linear_threshold():
    points = [1, 2, 3, 5, 10, 20]
    assert list(map(thresholds.gaussian_calibration, points)) == pytest.approx(
        [2.5070945, 3.5829302, 4.6483651, 6.7573201, 11.9546463, 22.2032526], abs=1e-6
    )
    assert list(map(thresholds.family_calibration, points)) == pytest.approx(
        [9.104517, 10.8684871, 12.4075523, 15.1913987, 21.4468194, 32.9147502], abs=1e-6
    )
    # Doubling the noise, the prior and the bound changes only the units.
    for unit in (1, 2):
        arms = thresholds.LinearConstants.of(np.eye(2), unit, unit)
        found = thresholds.choose("proven", 0.01, 2, arms, 2 * unit).at(1000)
        assert found == pytest.approx(22.126303, abs=1e-6)


def test_bounds_estimates_and_ties():
    two = theory.characteristic_time([0.6, 0.4])
    assert two.lower_bound(0.1) == pytest.approx(
        200 * special.rel_entr([0.1, 0.9], [0.9, 0.1]).sum()
    )
    n = two.samples(0.01, threshold="heuristic")
    assert n == pytest.approx(200 * np.log((1 + np.log(n)) / 0.01))
    tied = theory.characteristic_time([1, 1])
    assert tied.time == tied.samples() == np.inf
    assert theory.linear_characteristic_time(np.eye(2), [1, 1]).time == np.inf
    slack = theory.linear_characteristic_time(np.eye(2), [1, 1], epsilon=0.2)
    assert slack.time == pytest.approx(200)
    assert theory.linear_characteristic_time(np.eye(2), [1, 0], weights=[1, 0]).time == np.inf


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: theory.characteristic_time([1]), "two or more"),
        (lambda: theory.characteristic_time([1, np.nan]), "finite"),
        (lambda: theory.characteristic_time([2, 0], "bernoulli"), "possible bernoulli means"),
        (lambda: theory.characteristic_time([1, 0], "beta"), "family must be"),
        (lambda: theory.characteristic_time([1, 0], beta=1), "beta must be"),
        (lambda: theory.characteristic_time([1, 0], weights=[1, -1]), "weights needs"),
        (lambda: theory.characteristic_time([1, 1]).samples(5), "delta is"),
        (lambda: theory.linear_characteristic_time(np.eye(2), [1]), "each entry of theta"),
        (lambda: theory.design(np.ones((1001, 2))), "at most 1,000 arms"),
        (lambda: theory.design(np.eye(2), "d"), "kind must be"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
