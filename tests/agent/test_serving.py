"""Batches, rankings, propensities, the floor, summaries, frames, threads and limits."""

import copy
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import polars
import pytest
from matplotlib import pyplot
from scipy import integrate, stats

import ppl_bandits as pb
from ppl_bandits.data import limits
from tests.agent.test_agent import ARMS, clicks, future, linear
from tests.checks import SIGMAS, assert_follows, assert_share


def learnt(successes, trials=100, **options):
    agent = clicks(**options)
    failures = [trials - s for s in successes]
    agent.update_batch(ARMS * 2, [1] * 3 + [0] * 3, counts=[*successes, *failures])
    return agent


def chance_of_best(laws, arm):
    def density(x):
        return laws[arm].pdf(x) * np.prod([law.cdf(x) for law in laws if law is not laws[arm]])

    return integrate.quad(density, 0, 1, points=[0.2, 0.3, 0.4])[0]


CLOSE = [30, 34, 25]
LAWS = [stats.beta(1 + s, 101 - s) for s in CLOSE]


@pytest.mark.parametrize("sampler", ["exact", "sgld"])
def test_identical_arms_share_a_batch(sampler):
    agent = (
        pb.Agent(pb.families.Gaussian(), 2, sampler=sampler, seed=0)
        if sampler == "sgld"
        else clicks()
    )
    served = np.array(agent.select_batch(size=300))
    for arm in agent.arms:
        assert_share(served == arm, 1 / len(agent.arms))
    assert_share(served[1:] == served[:-1], 1 / len(agent.arms))
    assert agent.select_batch(size=300) != served.tolist()


def test_batches_probabilities_ranks_and_the_summary_agree_with_quadrature():
    agent = learnt(CLOSE)
    served, chances = np.array(agent.select_batch(size=4000)), agent.probabilities()
    firsts = np.array([agent.rank(k=1) for _ in range(1000)])
    summary = agent.summary(level=0.8)
    best = integrate.quad(lambda x: 1 - np.prod([law.cdf(x) for law in LAWS]), 0, 1)[0]
    for i, (arm, law) in enumerate(zip(ARMS, LAWS, strict=True)):
        chance, row = chance_of_best(LAWS, i), summary.loc[arm]
        assert_share(served == arm, chance)
        assert_share(firsts == arm, chance)
        assert [chances[arm], row["p_best"]] == pytest.approx([chance] * 2, abs=SIGMAS * 0.5 / 64)
        # A tail quantile and a difference of two values each have under twice the mean's error.
        truth = [100, law.mean(), *law.interval(0.8), best - law.mean()]
        found = row.drop("p_best").tolist()
        assert found == pytest.approx(truth, abs=2 * SIGMAS * law.std() / 64)


def test_each_decision_of_a_batch_has_its_own_context():
    agent = linear()
    agent.update_batch(ARMS, [5, 5, -5], [[1, 0], [0, 1], [1, 1]], counts=[1000] * 3)
    agent.update_batch(ARMS, [-5, -5, 0], [[0, 1], [1, 0], [1, -1]], counts=[1000] * 3)
    which = np.random.default_rng(0).integers(3, size=700)
    contexts = np.array([[1, 0], [0, 1], [-1, -1]])[which]
    served, propensities = agent.select_batch(contexts, return_probability=True)
    assert served == [ARMS[i] for i in which]
    assert (propensities == 1).all()
    assert agent.rank([1, 0]) == ["red", "blue", "green"]
    assert agent.rank([1, 0], among=["green", "blue"], k=5) == ["blue", "green"]
    assert agent.select_batch(contexts[:0]) == []


def test_only_the_worst_arm_is_eligible_and_then_none():
    agent = learnt([90, 50, 10])
    assert agent.select(among=["blue"], return_probability=True) == ("blue", 1)
    assert agent.probabilities(among=["blue"]) == {"blue": 1}
    assert agent.select_batch(size=5, among=["blue"]) == ["blue"] * 5
    for call in (agent.select, agent.rank, agent.probabilities):
        with pytest.raises(ValueError, match="among is empty"):
            call(among=[])


def test_propensities_are_right_and_never_zero():
    pair = ["red", "green"]
    assert learnt([90, 10, 0]).select(among=pair, return_probability=True) == ("red", 1)
    _, half = learnt([50, 50, 0]).select(among=pair, return_probability=True)
    assert half == pytest.approx(0.5, abs=SIGMAS * 0.5 / 32)
    # Green wins about 1 draw in 5,000, so the draws behind a propensity usually miss it.
    served, propensities = learnt([54, 30, 0]).select_batch(size=50_000, return_probability=True)
    assert "green" in served and propensities.min() > 0


def test_inverse_propensities_weigh_each_arm_as_one():
    agent = learnt(CLOSE)
    served, chances = zip(*[agent.select(return_probability=True) for _ in range(200)], strict=True)
    for arm in ARMS[:2]:
        weights = (np.array(served) == arm) / chances
        assert abs(weights.mean() - 1) < SIGMAS * weights.std() / np.sqrt(200)


def test_the_floor_is_served_reported_and_simulated():
    agent, expected = learnt([99, 1, 1], floor=0.1), dict(zip(ARMS, [0.8, 0.1, 0.1], strict=True))
    assert agent.probabilities() == pytest.approx(expected)
    assert agent.probabilities(among=ARMS[:2]) == pytest.approx({"red": 0.9, "green": 0.1})
    served, propensities = agent.select_batch(size=5000, return_probability=True)
    assert propensities == pytest.approx([expected[arm] for arm in served])
    singly = np.array([agent.select(among=["blue", "red"]) for _ in range(1500)])
    assert "green" not in singly
    assert_share(singly == "blue", 0.1)
    pulls = pb.simulate(agent, pb.envs.Bernoulli([0.99, 0.01, 0.01]), horizon=3000).pulls[0]
    for i, (arm, chance) in enumerate(expected.items()):
        assert_share(np.array(served) == arm, chance)
        assert_share(np.arange(3000) < pulls[i].item(), chance)


class Alternating:
    n_draws = 0

    def init(self, n_arms):
        return jnp.int32(0)

    def choose(self, key, state, evidence):
        return state + 1, state % 2


def test_a_policy_with_state_takes_a_batch_in_turn():
    agent = clicks(policy=Alternating())
    served, propensities = agent.select_batch(size=3, return_probability=True)
    assert (served, propensities.tolist()) == (["red", "green", "red"], [1, 1, 1])
    assert agent.probabilities() == {"red": 0, "green": 1, "blue": 0}


def test_looking_changes_no_decision():
    looked, plain = clicks(), clicks()
    looked.probabilities(), looked.summary(), looked.draw()
    assert looked.select(return_probability=True)[0] == plain.select()
    assert looked.select_batch(size=9, return_probability=True)[0] == plain.select_batch(size=9)
    assert future(looked) == future(plain)


def test_late_rewards_may_come_in_any_order():
    rng, agents = np.random.default_rng(0), (clicks(), clicks())
    served = np.array(agents[0].select_batch(size=60))
    rewards = rng.integers(2, size=60)
    agents[0].update_batch(served, rewards)
    for i in rng.permutation(60):
        agents[1].update(served[i], rewards[i])
    np.testing.assert_array_equal(*(agent.draw(size=5, seed=0) for agent in agents))


def test_the_plot_shows_labels_as_text_best_first():
    labels = ["$1 or $2", "_b", "c"]
    agent = pb.Agent(pb.families.Bernoulli(), labels, sampler="exact")
    agent.update_batch(labels[:2], [0, 1], counts=[50, 50])
    figure = agent.plot()
    figure.canvas.draw()
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == [" _b", "c", r"\$1 or \$2"]
    pyplot.close(figure)


FRAME = pandas.DataFrame({"b": [1.0, 0.0, 2.0], "a": [0, 3, 1]}, index=[5, 3, 9])


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
        lambda frame: polars.DataFrame(frame.to_dict("list")),
    ],
)
def test_columns_are_matched_by_name(form):
    named, plain = (
        pb.Agent(pb.families.LinearGaussian(), ARMS, sampler="exact", seed=0) for _ in "ab"
    )
    shuffled = FRAME.assign(note="text")[["note", "a", "b"]]
    for frame in (FRAME, shuffled):
        named.update_batch(polars.Series(ARMS), polars.Series([1, 2, 3]), form(frame))
        plain.update_batch(ARMS, [1, 2, 3], FRAME.to_numpy())
    assert named.select_batch(form(shuffled)) == plain.select_batch(FRAME.to_numpy())
    for row in (shuffled.iloc[1], shuffled.iloc[[1]], {"a": 3, "b": 0}):
        np.testing.assert_array_equal(named.draw(row, seed=0), plain.draw([0, 3], seed=0))
    with pytest.raises(ValueError, match="lacks 'b'"):
        named.select_batch(form(shuffled.rename(columns={"b": "B"})))


def offers(context, arm_context, reward):
    w = numpyro.sample("w", dist.Normal(0, 5).expand([2]).to_event(1))
    numpyro.sample("reward", dist.Normal(context["mood"] * (arm_context @ w)), obs=reward)


@pytest.mark.filterwarnings("ignore:shape requires ndarray")
def test_a_model_may_take_one_frame_as_a_dict_and_another_as_a_vector():
    agent = pb.Agent(offers, ARMS, sampler="laplace", seed=0)
    items = pandas.DataFrame({"size": [1, 0, 0], "price": [0, 1, 0]}, index=ARMS)
    rewards, moods = pandas.DataFrame({"y": [2, -2, 0]}), pandas.DataFrame({"mood": [1] * 3})
    agent.update_batch(ARMS, rewards, moods, arm_context=items, counts=[400] * 3)
    reordered = items.iloc[::-1, ::-1]
    for given in (reordered, reordered.to_dict("index"), items.to_numpy()):
        assert agent.rank({"mood": 1}, arm_context=given) == ["red", "blue", "green"]
    moods = {"mood": [1, -1, 1]}
    assert agent.select_batch(moods, arm_context=reordered) == ["red", "green", "red"]
    each = np.stack([np.roll(items, shift, axis=0) for shift in range(3)])
    assert agent.select_batch(moods, arm_context=each) == ["red", "blue", "blue"]
    drawn = agent.draw({"mood": 1}, arm_context=items, size=2000)
    assert_follows(drawn[:, 0], stats.norm(2 * 400 / 400.04, 400.04**-0.5))


def test_threads_lose_no_update():
    agent = pb.Agent(pb.families.Bernoulli(), ARMS, sampler="exact", seed=0)

    def work(worker):
        for _ in range(60):
            agent.select()
            agent.update(ARMS[worker % 3], worker % 2)
        copy.copy(agent).update("red", 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    np.testing.assert_array_equal(agent.draw(seed=0), learnt([60] * 3, 120).draw(seed=0))
    assert agent.summary()["pulls"].tolist() == [120] * 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: clicks(floor=0.4), "at most 1/3"),
        (lambda: clicks(floor=-0.1), "floor must be"),
        (lambda: clicks().select_batch(), "Say how many"),
        (lambda: clicks().rank(k=0), "k must be"),
        (lambda: clicks().summary(level=95), "level must be"),
        (lambda: linear().select_batch(np.ones((3, 2)), size=2), "each decision"),
        (lambda: linear().select_batch([[1, 1], [1, np.nan]]), "Row 1: context\\[1\\] = nan"),
        (lambda: linear().select_batch({}), "lacks|no columns"),
        (
            lambda: clicks().update_batch(ARMS, pandas.Series([True, None, True], dtype="boolean")),
            "Row 1: The reward nan is missing",
        ),
        (lambda: linear().select(FRAME), "use select_batch"),
        (lambda: pb.Agent(pb.families.Bernoulli(), 10**12), "at most 100,000 arms"),
        (lambda: clicks().select_batch(size=10**12), "at most 25,000,000"),
        (lambda: clicks().draw(size=10**12), "at most 66,666,666"),
        (lambda: clicks().posterior(10**12), "at most 33,333,333"),
        (
            lambda: pb.simulate(clicks(), pb.envs.Bernoulli([0.5] * 3), horizon=10**6, runs=10**6),
            "runs fit",
        ),
        (
            lambda: pb.Agent(pb.families.LinearGaussian(), 900, sampler="exact").select(
                np.ones(900)
            ),
            "About 220 arms of 900 parameters would fit",
        ),
    ],
)
def test_refusals_name_the_cause_or_what_would_fit(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_rows_past_the_limit_are_refused_whole(monkeypatch):
    agent = linear()
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 480)
    with pytest.raises(ValueError, match="10 of this width would fit"):
        agent.update_batch(["red"] * 10, np.ones(10), np.ones((10, 2)))
    assert "1 observation" in repr(agent)
