import json
from itertools import permutations

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from matplotlib import pyplot
from scipy import stats

import ppl_bandits as pb
from models import refunds, slates
from tests.checks import SIGMAS

MEANS = [0.5, 0, -0.5]


def test_a_slates_propensities_are_its_positions_chances():
    agent = pb.Agent(pb.families.Gaussian(MEANS), 3, sampler="exact", seed=0)
    right = np.zeros((3, 3))
    for order in permutations(range(3)):
        gaps = np.eye(3)[list(order[1:])] - np.eye(3)[list(order[:-1])]
        right[range(3), order] += stats.multivariate_normal(gaps @ MEANS, gaps @ gaps.T).cdf([0, 0])
    for _ in range(10):
        slate, chances = agent.rank(k=2, return_probability=True)
        np.testing.assert_allclose(chances, right[[0, 1], slate], atol=1e-3)


def test_the_gallerys_slate_model_tells_appeal_from_position():
    agent, rng = pb.Agent(slates.model, slates.arms, seed=0), np.random.default_rng(0)
    appeal, seen = dict(zip(slates.arms, [0.15, 0.3, 0.22, 0.1, 0.05], strict=True)), [1, 0.6, 0.3]
    for t in range(1500):
        slate = agent.rank({"position": 0}, k=3)
        # An order that has settled would confound each story with its position.
        for position, story in enumerate(slate if t % 4 else slate[::-1]):
            agent.update(
                story, rng.random() < appeal[story] * seen[position], {"position": position}
            )
    drawn = agent.posterior(500, 1).posterior["seen"].values[0]
    assert (abs(drawn.mean(axis=0) - seen) <= SIGMAS * drawn.std(axis=0)).all()
    assert (
        drawn.std(axis=0).max() < 0.1
        and agent.summary({"position": 0})["mean"].idxmax() == "science"
    )


def capped(reward, centre):
    mean = numpyro.sample("mean", dist.Normal(centre, 1))
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)
    numpyro.deterministic("safe", mean < 0)
    numpyro.deterministic("margin", -mean)


def guarded(centres=(0.5, -1.0), require="safe", **options):
    return pb.Agent(capped, 2, arm_params={"centre": centres}, require=require, seed=0, **options)


@pytest.mark.parametrize(
    ("options", "both"),
    [({}, None), ({"sampler": "nuts"}, None), ({"policy": "uniform"}, 0.5), ({"floor": 0.5}, 0.5)],
)
def test_decisions_are_among_the_arms_that_qualify(options, both):
    z = np.random.default_rng(0).normal([0.5, -1], 1, (10**6, 2))
    z = z[(z < 0).any(axis=1)]
    right = np.where((z < 0).all(axis=1), both or z[:, 0] > z[:, 1], z[:, 0] < 0).mean()
    agent = guarded(**options)
    # Each pool of 256 chains adds its own error.
    slack = SIGMAS * (2 * right * (1 - right) / 4000) ** 0.5
    assert np.mean(agent.select_batch(size=4000)) == pytest.approx(1 - right, abs=slack)
    assert agent.probabilities()[0] == pytest.approx(right, abs=slack)
    arm, chance = agent.select(return_probability=True)
    assert chance == pytest.approx(1 - right if arm else right, abs=0.12)


def test_the_summary_and_a_slate_heed_the_requirement(tmp_path):
    guarded((3.0, -1.0)).save(tmp_path / "agent")
    agent = pb.Agent.load(tmp_path / "agent", capped)
    table = agent.summary()
    np.testing.assert_allclose(table["p_qualifies"], stats.norm.cdf([-3, 1]), atol=0.03)
    np.testing.assert_allclose(table["p_best"], [0, 0.84], atol=0.03)
    assert sum(agent.rank() == [1] for _ in range(50)) > 47
    verdict = agent.best_arm()
    assert (verdict.arm, verdict.stop) == (1, False)


@pytest.mark.parametrize(
    "options", [{}, {"policy": "uniform"}, {"policy": "ids"}, {"policy": "ucb"}, {"floor": 0.4}]
)
def test_when_no_arm_qualifies_the_nearest_is_chosen_with_a_warning(options):
    agent = guarded((20.0, 9.0), **options)
    with pytest.warns(pb.SamplerWarning, match="no candidate met the requirement"):
        assert agent.select_batch(size=100) == [1] * 100
    assert agent.select(return_probability=True) == (1, pytest.approx(1))
    assert agent.probabilities() == {0: 0, 1: pytest.approx(1)} and agent.rank() == [1]
    assert agent.select(among=[0]) == 0
    table = agent.summary()
    assert table["expected_loss"].idxmin() == 1 and table["p_best"].sum() == 0


@pytest.mark.parametrize(
    ("site", "cause"), [("saef", r"sites are \['safe', 'margin'\]"), ("margin", "true or false")]
)
def test_a_site_that_is_no_requirement_is_refused(site, cause):
    with pytest.raises(pb.ModelError, match=cause):
        guarded(require=site)


def test_the_gallerys_guardrail_gives_up_the_arm_that_earns_most():
    settings = {"arm_params": refunds.arm_params, "example": refunds.example, "require": "safe"}
    agent = pb.Agent(refunds.model, refunds.arms, **settings)
    pulls = pb.simulate(agent, refunds.scenario(), horizon=2000, runs=2).pulls.sum("run")
    assert pulls.idxmax() == "bundle" and pulls.sel(arm="hard sell") < 800


def refund_rows(refunded, buyers):
    """For 1,000 visitors an arm, and the share of each one's buyers who want a refund."""
    back = np.multiply(refunded, buyers).round().astype(int)
    counts = np.column_stack([1000 - np.array(buyers), buyers - back, back]).ravel()
    rows = {"arm": np.repeat(refunds.arms, 3), "bought": [0, 1, 1] * 3, "refunded": [0, 0, 1] * 3}
    return pandas.DataFrame(rows).loc[np.arange(9).repeat(counts)]


@pytest.mark.parametrize(
    ("refunded", "arm", "stop", "words"),
    [
        ((0.02, 0.02, 0.3), "bundle", True, "is the best that meets 'safe', with"),
        ((0.02, 0.08, 0.3), "bundle", False, "Keep going"),
        ((0.02, 0.02, 0.13), "bundle", False, "Keep going"),
        ((0.3, 0.6, 0.5), "plain", False, "No arm is likely to meet"),
    ],
)
def test_every_report_goes_by_the_arms_that_qualify(refunded, arm, stop, words, run, tmp_path):
    rows = refund_rows(refunded, (100, 250, 300))
    settings = {"arm_params": refunds.arm_params, "example": refunds.example, "require": "safe"}
    agent = pb.Agent(refunds.model, refunds.arms, seed=0, **settings)
    agent.update_batch(rows["arm"], rows[["bought", "refunded"]])
    verdict, table = agent.best_arm(), agent.summary()
    assert (verdict.arm, verdict.stop) == (arm, stop) and words in str(verdict)
    assert table["expected_loss"].idxmin() == arm and table["expected_loss"].min() >= 0

    if words == "Keep going":
        return
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    columns = "--arm", "arm", "--reward", "bought", "--reward", "refunded"
    _, out, _ = run(
        "analyze", tmp_path / "log.csv", *columns, "--model", refunds.__file__, "--json"
    )
    found = json.loads(out)
    assert (found["best_arm"]["arm"], found["best_arm"]["stop"]) == (arm, stop)
    assert found["arms"][0]["arm"] == arm and found["arms"][0]["traffic"] > 0.7
    assert min(x["expected_loss"] for x in found["arms"]) >= 0 and words in found["verdict"]


@pytest.mark.parametrize("policy", ["thompson", "ids"])
def test_evaluate_follows_a_guardrail_that_no_arm_meets(policy):
    arms = np.arange(400) % 2
    log = {"arm": arms, "reward": np.random.default_rng(0).normal(5.0 * arms), "probability": 0.5}
    found = pb.evaluate(guarded((20.0, 9.0), policy=policy), pandas.DataFrame(log))
    assert found.estimate == pytest.approx(5, abs=SIGMAS / 200**0.5)


def test_segments_average_each_arm_over_their_contexts():
    agent, rng = (
        pb.Agent(pb.families.LinearGaussian(), ["a", "$b$"], sampler="exact"),
        np.random.default_rng(0),
    )
    people = pandas.DataFrame({"one": 1.0, "age": rng.normal(size=6000)})
    agent.update_batch(["a"] * 50, people["age"][:50], people[:50])
    people["group"] = np.where(people["age"] > 0, "_old", None)
    table, x = agent.segments(people, "group", seed=0), people[["one", "age"]].to_numpy()
    covariance = np.linalg.inv(np.eye(2) + x[:50].T @ x[:50])
    for row, own in [(table.iloc[0], x[:, 1] > 0), (table.iloc[2], x[:, 1] <= 0)]:
        centre = x[own].mean(axis=0)
        mean, sd = centre @ covariance @ x[:50].T @ x[:50, 1], (centre @ covariance @ centre) ** 0.5
        assert row["mean"] == pytest.approx(mean, abs=SIGMAS * sd / 64)
        assert row["upper"] - row["lower"] == pytest.approx(3.92 * sd, rel=0.08)
        assert row["p_best"] == pytest.approx(
            stats.norm.cdf(mean / (sd**2 + centre @ centre) ** 0.5), abs=0.04
        )
    assert table.index.names == ["group", "arm"] and list(table) == list(agent.summary(x[0]))
    assert agent.segments(x[:9], x[:9, 1] > 0, draws=50).index.names == ["segment", "arm"]
    figure = agent.plot_segments(people[:99], "group")
    figure.canvas.draw()
    assert [text.get_text() for text in figure.legends[0].texts] == ["a", r"\$b\$"]
    assert figure.axes[0].get_yticklabels()[0].get_text() == " _old"
    pyplot.close(figure)
    with pytest.raises(ValueError, match="6,000 segments"):
        agent.segments(people, "age")
    with pytest.raises(ValueError, match="no column 'town'"):
        agent.segments(people, "town")
