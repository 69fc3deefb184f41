"""`evaluate` and `replay` on logs of slates."""

import copy
import itertools

import numpy as np
import pandas
import pytest

import ppl_bandits as pb
from tests.agent.test_slates_by_id import fading

RATES, SEEN = np.array([0.6, 0.45, 0.3, 0.1]), np.array([1.0, 0.6, 0.3])
ORDERS = np.array(list(itertools.permutations(range(4), 3)))


def taught(count=12, **options):
    agent = pb.Agent(pb.families.Bernoulli(), 4, sampler="exact", seed=0, **options)
    agent.update_batch([0, 1, 2, 3] * 2, [1] * 4 + [0] * 4, weights=count * np.r_[RATES, 1 - RATES])
    return agent


def true_values(count=12, floor=0.0):
    """Those of `taught` at each position, from NumPy's own draws."""
    draws = np.random.default_rng(1).beta(1 + count * RATES, 1 + count * (1 - RATES), (10**5, 4))
    greedy = RATES[np.argsort(-draws)[:, :3]].mean(axis=0)
    return SEEN * ((1 - 4 * floor) * greedy + 4 * floor * RATES.mean())


def uniform_log(slates, seed=0):
    rng = np.random.default_rng(seed)
    arms = ORDERS[rng.integers(len(ORDERS), size=slates)]
    rewards = rng.random(arms.shape) < RATES[arms] * SEEN
    columns = {"arm": arms.ravel(), "reward": 1 * rewards.ravel(), "probability": 0.25}
    return pandas.DataFrame(columns | {"position": np.tile([0, 1, 2], slates)})


@pytest.mark.parametrize("floor", [0.0, 0.15])
def test_a_frozen_agent_on_its_own_slates_gets_its_own_value(floor):
    frozen, rng = taught(floor=floor), np.random.default_rng(0)
    serving = copy.copy(frozen)
    for _ in range(1000):
        serving.decide(k=3)
    log = serving.waiting().drop(columns=["status", "matured"])
    log["reward"] = 1 * (rng.random(len(log)) < RATES[log["arm"]] * SEEN[log["position"]])
    result, truth = pb.evaluate(frozen, log, level=0.99), true_values(floor=floor)
    assert (result.status, result.findings) == ("unclear", ())
    assert result.estimate == pytest.approx(log["reward"].mean(), abs=0.004)
    assert result.effective_rows > 0.99 * len(log)
    assert ((result.positions["lower"] < truth) & (truth < result.positions["upper"])).all()
    assert "a position" in result.verdict and "logged\nposition" in repr(result).replace("  ", "")


def test_another_policy_gets_its_value_at_each_position():
    result, truth = pb.evaluate(taught(), uniform_log(20_000), level=0.99), true_values()
    assert result.status == "better"
    assert result.lower < truth.mean() < result.upper < result.lower + 0.02
    assert ((result.positions["lower"] < truth) & (truth < result.positions["upper"])).all()
    assert result.positions["rows"].tolist() == [20_000] * 3


def test_the_interval_allows_for_rows_of_one_slate_that_go_together():
    log = uniform_log(4000)
    log["reward"] = np.random.default_rng(0).normal(size=4000).repeat(3)
    for own in (log, log.assign(id=np.arange(4000).repeat(3)).sample(frac=1, random_state=0)):
        result = pb.evaluate(np.full(len(log), 0.25), own)
        assert result.upper - result.lower == pytest.approx(2 * 1.96 / 4000**0.5, rel=0.1)
        assert any("rows of one slate go together" in x for x in result.findings)


def test_an_agents_own_log_is_read_as_it_is_and_recognised():
    def served(seed):
        agent = pb.Agent(fading, 3, policy="uniform", seed=seed)
        for id in range(150):
            slate = agent.decide(k=3, id=id)
            for arm, loss in zip(slate.arms, (0, 2, 5), strict=True):
                agent.report(id, arm - loss + rng.normal(), arm=arm)
        return agent

    rng = np.random.default_rng(0)
    first, second = served(0), served(1)
    with pytest.warns(pb.evaluation.OverlapWarning, match="has learnt from rows"):
        pb.evaluate(first, first.log())
    assert pb.evaluate(second, first.log()).obstacle is None
    greedy = pb.Agent(fading, 3, seed=0)
    greedy.update_batch([0, 1, 2], [0.0, 1.0, 2.0], counts=[999] * 3)
    found = pb.evaluate(greedy, first.log(), level=0.99).positions
    assert ((found["lower"] < [2, -1, -5]) & (found["upper"] > [2, -1, -5])).all()


def test_replay_takes_a_row_if_its_arm_is_picked_for_its_position():
    result = pb.replay(taught(10**6), uniform_log(2000))
    assert abs(result.used.item() - 1500) < 4 * (6000 * 3 / 16) ** 0.5
    assert abs(result.mean_reward.item() - (RATES[:3] * SEEN).mean()) < 4 * 0.5 / 1500**0.5


def test_a_column_called_position_counts_only_if_it_is_one():
    log, agent = uniform_log(500), taught()
    expected = pb.evaluate(agent, log).estimate
    assert pb.evaluate(agent, log.assign(position="manager")).positions is None
    with pytest.warns(pb.evaluation.OverlapWarning, match="count from 1"):
        assert pb.evaluate(agent, log.assign(position=log["position"] + 1)).estimate == expected
    renamed = log.rename(columns={"position": "slot"})
    assert pb.evaluate(agent, renamed, position="slot").estimate == expected
    shuffled = log.sample(frac=1, random_state=0)
    with pytest.warns(pb.evaluation.OverlapWarning, match="do not lie in slates"):
        assert pb.evaluate(agent, shuffled).positions is None
    assert len(pb.evaluate(agent, shuffled, position="position").positions) == 3
    with pytest.raises(ValueError, match=r"row 1 has 0\.5 in column 'position'"):
        pb.evaluate(agent, log.assign(position=log["position"] / 2), position="position")
