"""The sampling rules' parts, and the rules on a live agent."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import ppl_bandits as pb
from ppl_bandits.policies import budget, challengers
from ppl_bandits.policies.exploring import Suited
from ppl_bandits.policies.registry import BY_NAME, resolve
from ppl_bandits.policies.top_two import log_improvement
from ppl_bandits.stopping.beliefs import Normal
from ppl_bandits.stopping.closed_form import ClosedForm
from tests.compiling import quick_jit

P = pb.policies
RIVALS = np.arange(4) > 0
KEYS = jax.random.split(jax.random.key(0), 20_000)


def assert_law(chosen, law):
    counts = np.bincount(chosen, minlength=4)[1:]
    assert counts.sum() == len(chosen)
    assert stats.chisquare(counts, len(chosen) * np.divide(law, np.sum(law))).pvalue > 1e-5


@jax.jit
def normal_challengers(posterior):
    return jax.vmap(lambda key: challengers.normal_challenger(key, posterior, 0, RIVALS))(KEYS)


def test_the_normal_challenger_has_the_law_of_redrawing_even_far_in_the_tail():
    near = Normal(np.array([1, 0.8, 0.75, 0.5]), np.array([100, 50, 30, 10]) ** -0.5)
    assert_law(normal_challengers(near), [0.398557, 0.378276, 0.223167])

    # Redrawing would take 10^40 tries here.
    far = Normal(np.array([0, -19, -30, -15.05]), np.array([1, 1, 2, 0.5]))
    grid = np.linspace(-40, 10, 20_001)[:, None]
    below = stats.norm.logcdf(grid, *far)
    logs = stats.norm.logpdf(grid, *far) + below.sum(axis=1, keepdims=True) - below
    assert_law(normal_challengers(far), special.softmax(special.logsumexp(logs, axis=0)[1:]))


def test_the_normal_challenger_respects_correlation():
    root = np.array([[1, 0], [0, 1], [0.8, 0.5], [0.9, -0.6]])
    means = root @ [1.2, 0]
    draws = means + np.random.default_rng(0).normal(size=(2_000_000, 2)) @ root.T
    assert_law(normal_challengers(Normal(means, root)), np.bincount(draws.argmax(axis=1))[1:])


chances_of_best = jax.jit(challengers.log_chances_of_best, static_argnums=0)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("bernoulli", [41, 13, 5, 3], [3, 3, 2, 1]),
        ("bernoulli", [5e5, 4.9e4, 2, 1], [5e5, 5.1e4, 14, 16]),
        ("bernoulli", [0.5, 0.5, 1.5, 0.5], [3.5, 30.5, 9.5, 0.5]),
        ("poisson", [5000, 400, 1, 30], [1000, 110, 7, 14]),
    ],
)
def test_chances_of_being_best_agree_with_a_fine_grid(family, first, second):
    first, second = np.array(first, float), np.array(second, float)
    grid = np.concatenate([np.linspace(-40, -2, 4000), np.linspace(-1.999, 2, 40_000)])
    grid = np.append(grid, np.linspace(2.001, 30, 4000))[:, None]
    if family == "bernoulli":
        x, law = special.expit(grid), stats.beta(first, second)
        density = law.pdf(x) * x * (1 - x)
    else:
        x, law = np.exp(grid), stats.gamma(first, scale=1 / second)
        density = law.pdf(x) * x
    below = law.cdf(x)
    truth = [
        np.trapezoid(density[:, j] * np.delete(below, j, 1).prod(axis=1), grid[:, 0])
        for j in range(4)
    ]
    found = np.exp(np.asarray(chances_of_best(family, first, second, 0, RIVALS), float))
    matters = np.array(truth) > 1e-4 * sum(truth[1:])
    assert found[matters] == pytest.approx(np.array(truth)[matters], rel=3e-3, abs=0)


def test_expected_improvement_keeps_its_digits_in_the_tail():
    points = np.array([2, 0, -3, -4.9, -5.1, -12, -25])
    exact = [
        integrate.quad(lambda x, z=z: x * np.exp(x * z - x * x / 2), 0, np.inf)[0] for z in points
    ]
    expected = np.log(2 * np.array(exact)) + stats.norm.logpdf(points)
    assert np.asarray(jax.jit(log_improvement)(2.0 * points, 4.0)) == pytest.approx(
        expected, abs=2e-3
    )


@given(st.integers(2, 5000), st.integers(0, 10**6))
def test_sequential_halving_ends_with_one_arm_within_its_budget(arms, extra):
    phases = budget.halving_phases(arms)
    assert phases == np.ceil(np.log2(arms))
    alive, spent = arms, 0
    for _ in range(phases):
        pulls, kept = budget.halving_phase(arms * phases + extra, arms, alive)
        assert pulls >= 1
        alive, spent = kept, spent + alive * pulls
    assert alive == 1 and spent <= arms * phases + extra


ONES = np.ones(4)
GAUSSIAN = ClosedForm("gaussian", {"prior_mean": 0 * ONES, "prior_sd": ONES, "noise_sd": ONES})
FEATURES = np.array([[1, 0], [0, 1], [0.8, 0.5], [3, 3]])
LINEAR = ClosedForm("linear", {"features": FEATURES, "prior_sd": ONES, "noise_sd": ONES})


@partial(quick_jit, static_argnums=0)
def play(policy, means, eligible):
    """The pulls after 200 rounds without noise."""

    def step(carry, key):
        state, pulls = carry
        draws = means + jax.random.normal(key, (policy.n_draws, 4)) / jnp.sqrt(pulls + 1)
        seen = P.Evidence(draws, pulls, means * (pulls > 0), eligible)
        state, arm = policy.choose(jax.random.fold_in(key, 99), state, seen)
        return (state, pulls.at[arm].add(1)), None

    return jax.lax.scan(step, (policy.init(4), jnp.zeros(4, jnp.int32)), KEYS[:200])[0][1]


@pytest.mark.parametrize(
    ("rule", "model", "expected"),
    [
        (P.RoundRobin(), None, [67, 67, 66]),
        # 200 / (3 x 2) each, then 200 / (2 x 2) for two, and the one left over to the winner.
        (P.SequentialHalving(budget=200, pooled=False), GAUSSIAN, [84, 33, 83]),
        # H = 4/3, so the phases end at ceil(197 / 4) and ceil(197 x 3 / 8) pulls.
        (P.SuccessiveRejects(budget=200), GAUSSIAN, [76, 50, 74]),
        (P.TrackAndStop(), GAUSSIAN, None),
        (P.GAllocation(), LINEAR, [100, 100, 0]),
    ],
    ids=lambda x: type(x).__name__,
)
def test_schedules_count_only_the_eligible_arms(rule, model, expected):
    policy, means = rule if model is None else Suited(rule, model, False), FEATURES @ [1, 0.0]
    pulls = np.asarray(play(policy, means, np.arange(4) < 3))
    if expected is None:
        # The far arm is owed less than the sqrt(n) - K/2 pulls that it is forced to have.
        assert pulls[1] == 13 and abs(pulls[0] - pulls[2]) <= 1 and pulls[3] == 0
    else:
        assert pulls.tolist() == [*expected, 0]
    assert play(policy, means, np.arange(4) == 1).tolist() == [0, 200, 0, 0]


@pytest.mark.parametrize(
    ("rule", "model"),
    [
        (P.TTTS(beta="adaptive"), None),
        (P.TTEI(), GAUSSIAN),
        (P.LUCB(), GAUSSIAN),
        (P.LinGameC(), LINEAR),
    ],
    ids=lambda x: type(x).__name__,
)
def test_rules_favour_the_arms_that_matter_and_never_an_ineligible_one(rule, model):
    policy, means = Suited(rule, model, True), FEATURES @ [2, 0.0]
    pulls = np.asarray(play(policy, means, np.arange(4) < 3))
    assert pulls[3] == 0
    # Linear arms 0 and 2 differ most along the second axis, which arm 1 measures.
    assert pulls.argmax() == 1 if model is LINEAR else pulls[1] < min(pulls[0], pulls[2]) / 2
    assert play(policy, means, np.arange(4) == 1).tolist() == [0, 200, 0, 0]


def test_every_name_gives_an_exported_policy_that_its_options_rebuild():
    for name in BY_NAME:
        policy = resolve(name)
        assert type(policy).__name__ in P.__all__
        assert type(policy)(**vars(policy)) == policy


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: P.T3C(beta=1), 'between 0 and 1, or "adaptive"'),
        (lambda: P.TTTS(epsilon=-1), "epsilon must be"),
        (lambda: P.EBTCI(draws=1), "draws must be"),
        (lambda: P.LUCB(delta=2), "delta is"),
        (lambda: P.LinGapE(threshold="tight"), "threshold must be"),
        (lambda: P.SequentialHalving(budget=0), "budget must be"),
        (lambda: Suited(P.LinGame(), GAUSSIAN, True), "LinGame needs .* pb.families.LinearArms"),
        (
            lambda: Suited(P.TTTS(), ClosedForm("poisson", {"rate": np.ones(2000)}), True),
            "1,024 arms",
        ),
        (lambda: Suited(P.TrackAndStop(), None, True), "Gaussian or Bernoulli or Poisson"),
        (lambda: play(Suited(P.SuccessiveRejects(), GAUSSIAN, True), ONES, RIVALS), "a budget"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
