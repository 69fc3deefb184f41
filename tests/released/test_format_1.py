"""Files of format 1 open with all their rows, and follow the closed-form posterior."""

import numpy as np
import pytest
from scipy import stats

import ppl_bandits as pb
from tests.checks import assert_follows
from tests.released import agents
from tests.released.agents import ARMS, CONTEXTS, COUNTS, FOLDER, REWARDS
from tests.released.checks import one_hot, posterior, saved_rows

OWN = {
    "family": {},
    "per_arm": {"model": agents.regression},
    "joint": {"model": agents.siblings},
    "plug_in": {"sampler": agents.Conjugate()},
}
ONE_HOT = one_hot(ARMS)


def load(name):
    return pb.Agent.load(FOLDER / f"format_1_{name}.zip", **OWN[name])


def value_law(features, prior_covariance, direction):
    mean, covariance = posterior(features, REWARDS, COUNTS, prior_covariance)
    return stats.norm(direction @ mean, np.sqrt(direction @ covariance @ direction))


@pytest.mark.parametrize("name", OWN)
def test_every_row_is_kept(name, tmp_path):
    load(name).save(tmp_path / "again.zip")
    assert saved_rows(tmp_path / "again.zip") == saved_rows(FOLDER / f"format_1_{name}.zip")


@pytest.mark.parametrize("name", ["family", "plug_in"])
def test_independent_means(name):
    agent = load(name)
    assert agent.summary()["pulls"].tolist() == (COUNTS @ ONE_HOT).tolist()
    for draws, direction in zip(agent.draw(size=3000).T, np.eye(3), strict=True):
        assert_follows(draws, value_law(ONE_HOT, np.eye(3), direction))


def test_a_model_for_each_arm_with_its_constants_and_column_names():
    draws = load("per_arm").draw({"y": 2, "x": 1}, size=3000)
    for arm, prior_sd in enumerate([1, 2, 0.5]):
        law = value_law(CONTEXTS * ONE_HOT[:, [arm]], prior_sd**2 * np.eye(2), np.array([1, 2]))
        assert_follows(draws[:, arm], law)


def test_a_joint_model_still_learns_from_its_removed_arm():
    agent = load("joint")
    assert agent.arms == ["a", "c"]
    agent.add_arm("b")
    for draws, direction in zip(agent.draw(size=3000).T, np.eye(3), strict=True):
        assert_follows(draws, value_law(ONE_HOT, 4 + np.eye(3) / 4, direction))


def test_a_plug_in_and_a_policy_carry_on_from_their_saved_state():
    agent = load("plug_in")
    assert [agent.select() for _ in range(3)] == ["b", "c", "a"]
    fresh = agents.plug_in()
    counted = [x.posterior(1, 1).sample_stats["draws"].values.tolist() for x in (agent, fresh)]
    assert counted[0] == counted[1]


@pytest.mark.filterwarnings("ignore:The sampler's state has changed")
def test_an_exact_family_with_added_and_removed_arms():
    agent = pb.Agent.load(FOLDER / "format_1.zip")
    assert agent.summary()["pulls"].to_dict() == {"red": 3, "blue": 8, "new": 0}
    agent.add_arm("green")
    for draws, law in zip(agent.draw(size=3000).T, [(4, 1), (201, 1), (3, 7), (2, 1)], strict=True):
        assert_follows(draws, stats.beta(*law))
