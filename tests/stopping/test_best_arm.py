"""`Agent.best_arm`, against formulas worked with SciPy."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import ppl_bandits as pb
from ppl_bandits.stopping.rule import DRAWS
from tests.checks import SIGMAS


def coins(wins, trials, **options):
    agent = pb.Agent(pb.families.Bernoulli(), list("abc"), sampler="exact", seed=0, **options)
    counts = [*wins, *np.subtract(trials, wins)]
    agent.update_batch(list("abcabc"), [1, 1, 1, 0, 0, 0], counts=counts)
    return agent


def bernoulli_cost(wins, trials, epsilon):
    """The log likelihood lost by making the second arm better than the first by epsilon."""

    def loss(rate):
        best = stats.binom.logpmf(wins, trials, np.divide(wins, trials))
        return np.sum(best - stats.binom.logpmf(wins, trials, [rate, rate + epsilon]))

    return optimize.minimize_scalar(loss, bounds=(0, 1 - epsilon), options={"xatol": 1e-12}).fun


@pytest.mark.parametrize("epsilon", [0, 0.001])
@pytest.mark.parametrize("scale", [1, 3000])
def test_the_bernoulli_statistic_is_a_likelihood_ratio(epsilon, scale):
    wins, trials = scale * np.array([30, 65, 0]), scale * np.array([1000, 1100, 200])
    verdict = coins(wins, trials).best_arm(0.01, epsilon=epsilon)
    expected = min(bernoulli_cost(wins[[1, j]], trials[[1, j]], epsilon) for j in (0, 2))
    assert verdict.statistic == pytest.approx(expected, rel=1e-6)
    assert verdict.threshold == pytest.approx(np.log(2 * trials.sum() * 2 / 0.01), abs=1e-9)
    assert (verdict.arm, verdict.stop, verdict.guarantee) == ("b", scale > 1, "proven")
    assert str(verdict).startswith("Stop: arm 'b' is" if scale > 1 else "Keep going: arm 'b'")


def test_gaussian_arms_under_each_rule_and_looking_again_compiles_nothing(compilations):
    noise, pulls, means = np.array([1, 2, 1.0]), np.array([400, 500, 100]), np.array([-1, -1.5, -2])
    agent = pb.Agent(pb.families.Gaussian(noise_sd=noise), 3, sampler="exact")
    agent.update(1, means[1])
    early = agent.best_arm()
    assert (early.arm, early.stop, early.statistic) == (1, False, 0)
    agent.update_batch([0, 1, 2], means, counts=pulls - [0, 1, 0])

    compilations.clear()
    variances = noise**2 / pulls
    z = (means[0] - means[1:]) / np.sqrt(variances[0] + variances[1:])
    proven = agent.best_arm(0.01)
    assert not compilations
    heuristic = agent.best_arm(0.01, threshold="heuristic")
    assert proven.statistic == heuristic.statistic == pytest.approx(z.min() ** 2 / 2)
    assert (proven.stop, heuristic.stop, heuristic.guarantee) == (False, True, "unproven")
    assert "unproven" in str(heuristic)

    bayesian = agent.best_arm(0.01, rule="bayesian")
    assert bayesian.statistic == pytest.approx(-special.logsumexp(stats.norm.logsf(z)))
    doubt = np.exp(-((np.sqrt(proven.threshold) + 0.5**0.5) ** 2)) / np.sqrt(2 * np.pi)
    assert bayesian.threshold == pytest.approx(-np.log(doubt))


def test_linear_arms_need_a_bound_for_a_proof_and_learn_from_removed_arms():
    features = np.array([[1, 0], [0, 1], [0.8, 0.5]])
    agent = pb.Agent(pb.families.LinearArms(features, prior_sd=2, noise_sd=0.5), 3, sampler="exact")
    agent.update_batch([0, 1], [1.0, 0.1], counts=[200, 300])
    agent.remove_arm(1)
    covariance = np.diag(1 / (np.array([200, 300]) / 0.25 + 1 / 4))
    gap, theta = features[0] - features[2], covariance @ [200, 30] / 0.25
    verdict = agent.best_arm(norm_bound=1.5)
    assert verdict.statistic == pytest.approx(
        (gap @ theta) ** 2 / (2 * gap @ covariance @ gap), 1e-5
    )
    ridge = 0.25 / 4
    root = np.sqrt(np.log(20) + np.log1p(500 / (2 * ridge))) + np.sqrt(ridge / 2) * 1.5 / 0.5
    assert (verdict.threshold, verdict.guarantee) == (pytest.approx(root**2), "proven")
    assert agent.best_arm().guarantee == "approximate"
    with pytest.raises(ValueError, match="needs norm_bound"):
        agent.best_arm(threshold="proven")
    twins = pb.Agent(pb.families.LinearArms(features[[0, 1, 0]]), list("abc"), sampler="exact")
    with pytest.raises(ValueError, match="'a' and 'c' have the same features"):
        twins.best_arm()


def test_any_other_model_is_judged_from_draws_in_the_given_context():
    agent = pb.Agent(pb.families.LinearGaussian(), ["up", "down"], sampler="exact", policy="t3c")
    agent.update_batch(["up", "down"], [0.5, -0.5], [[1.0], [1.0]], counts=[99, 99])
    assert agent.best_arm(context=[-1.0], seed=0).arm == "down"
    verdict = agent.best_arm(context=[2.0], seed=0)
    assert (verdict.arm, verdict.stop, verdict.guarantee) == ("up", True, "approximate")
    assert verdict.statistic == pytest.approx(0.99**2 / 0.04, rel=SIGMAS * np.sqrt(2 / DRAWS))
    assert not agent.best_arm(context=[0.0], seed=0).stop
    with pytest.raises(ValueError, match="No threshold is proven"):
        agent.best_arm(context=[1.0], threshold="proven")


def test_a_live_top_two_agent_serves_its_law_and_outlives_saving_and_removal(tmp_path):
    agent = coins([90, 50, 2], [100, 100, 20], policy=pb.policies.T3C(beta=0.25))
    served = agent.select_batch(size=2000)
    assert stats.binomtest(served.count("a"), 2000, 0.25).pvalue > 1e-5
    assert set(served) == {"a", "b"}
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent").select_batch(size=50) == agent.select_batch(size=50)

    agent.remove_arm("a")
    assert agent.best_arm().arm == "b"
    agent.remove_arm("b")
    assert (agent.best_arm().arm, agent.best_arm().stop) == ("c", True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delta": 0}, "delta is"),
        ({"delta": "0.05"}, "delta is"),
        ({"epsilon": -0.1}, "epsilon must be"),
        ({"epsilon": np.nan}, "epsilon must be"),
        ({"epsilon": 2}, "difference of rates"),
        ({"threshold": 5}, "threshold must be one of"),
        ({"rule": "wald"}, "rule must be one of"),
        ({"norm_bound": 1}, "weights of LinearArms"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        pb.Agent(pb.families.Bernoulli(), list("abc"), sampler="exact").best_arm(**options)


def unknown_noise(rewards, **prior):
    agent = pb.Agent(pb.families.NormalInverseGamma(**prior), 2, sampler="exact", seed=0)
    agent.update_batch(np.repeat([0, 1], list(map(len, rewards))), np.concatenate(rewards))
    return agent.best_arm(seed=0)


def test_two_rows_of_each_arm_are_not_enough_however_far_apart():
    assert not unknown_noise([[41, 44], [-25, -28]]).stop


def test_a_prior_that_holds_the_noise_too_low_gives_the_evidence_of_a_t_test():
    rng = np.random.default_rng(0)
    rewards = [30 * stats.zscore(rng.normal(size=400)) + shift for shift in (0, 3)]
    # The posterior's own evidence would be 20 times this.
    verdict = unknown_noise(rewards, shape=4000, scale=4000, prior_count=1e-3)
    expected = stats.ttest_ind(*rewards).statistic ** 2 / 2
    assert verdict.statistic == pytest.approx(expected, rel=SIGMAS * 2 * np.sqrt(2 / 128))
    assert verdict.conflict and not verdict.stop and "priors" in str(verdict)
    rewards[1] += 30
    assert unknown_noise(rewards, shape=4000, scale=4000, prior_count=1e-3).stop


@pytest.mark.parametrize("joint", [False, True])
def test_a_narrow_prior_does_not_make_a_winner_of_the_arm_with_more_rows(joint):
    model = pb.families.LinearArms(np.eye(2), noise_sd=10) if joint else None
    agent = pb.Agent(model or pb.families.LinearGaussian(noise_sd=10), 2, sampler="exact")
    rewards = np.random.default_rng(0).normal(100, 10, 330)
    context = None if joint else np.ones((330, 1))
    agent.update_batch([0] * 30 + [1] * 300, rewards, context)
    context = None if joint else [1.0]
    assert agent.summary(context, seed=0)["p_best"][1] == 1
    assert not agent.best_arm(context=context, seed=0).stop


def test_equal_arms_on_an_unforeseen_scale_seldom_get_a_winner_in_simulation():
    agent = pb.Agent(pb.families.NormalInverseGamma(), 2, sampler="exact", policy="t3c")
    options = {"runs": 128, "look_every": 1, "max_rounds": 60}
    assert pb.identify(agent, pb.envs.Gaussian([0, 0], 30), **options).stopped.mean() <= 0.05
    apart = pb.identify(agent, pb.envs.Gaussian([0, 90], 30), **options)
    assert apart.stopped.mean() > 0.9 and apart.correct.all()
