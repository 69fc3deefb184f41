"""Files of format 2, with every kind of state, open whole and carry on."""

import numpy as np
import pytest
from scipy import stats

import ppl_bandits as pb
from tests.checks import SIGMAS, assert_follows
from tests.released import agents
from tests.released.agents import (
    ARMS,
    CONTEXTS,
    COUNTS,
    FOLDER,
    MANY_CONTEXTS,
    MANY_REWARDS,
    PRIOR_SDS,
    REWARDS,
    SHIFTING_ARMS,
    SHIFTING_REWARDS,
)
from tests.released.checks import one_hot, posterior, saved_rows

pytestmark = pytest.mark.filterwarnings("error")

OWN = {
    "pools": {"model": agents.regression},
    "changed_arms": {"model": agents.siblings},
    "ula": {},
    "exact": {},
    "nuts": {},
    "laplace": {},
    "plug_in": {"sampler": agents.Conjugate()},
    "window": {},
    "watching": {},
    "watching_jointly": {"model": agents.siblings},
}
SIBLINGS_PRIOR = 4 + np.eye(4) / 4
# The fewest independent draws that a saved pool is worth.
POOL_WORTH = 80


def load(name):
    return pb.Agent.load(FOLDER / f"format_2_{name}.zip", **OWN[name])


def assert_values_follow(agent, mean, covariance, context=None):
    """Decisions come first, since they use the saved state as it stands."""
    values = np.random.default_rng(0).multivariate_normal(mean, covariance, 100_000)
    chances = np.bincount(values.argmax(axis=1), minlength=len(mean)) / len(values)
    chosen = np.array([agent.select(context) for _ in range(400)])
    shares = one_hot(chosen, agent.arms).mean(axis=0)
    errors = np.sqrt((chances * (1 - chances) + 1 / POOL_WORTH) * (1 / POOL_WORTH + 1 / 400))
    assert (abs(shares - chances) < SIGMAS * errors).all()
    for arm, draws in enumerate(agent.draw(context, size=3000).T):
        assert_follows(draws, stats.norm(mean[arm], np.sqrt(covariance[arm, arm])))


@pytest.mark.parametrize("name", OWN)
def test_every_row_is_kept(name, tmp_path):
    load(name).save(tmp_path / "again.zip")
    assert saved_rows(tmp_path / "again.zip") == saved_rows(FOLDER / f"format_2_{name}.zip")


@pytest.mark.parametrize("name", ["ula", "exact", "nuts", "laplace"])
def test_a_sampler_carries_on(name):
    agent = load(name)
    assert agent.summary()["pulls"].tolist() == (COUNTS @ one_hot(ARMS)).tolist()
    assert_values_follow(agent, *posterior(one_hot(ARMS), REWARDS, COUNTS, np.eye(3)))

    agent.update("c", 9.0)
    more = one_hot(np.append(ARMS, "c")), np.append(REWARDS, 9), np.append(COUNTS, 1)
    assert_values_follow(agent, *posterior(*more, np.eye(3)))


def test_pools_with_many_rows_few_and_none():
    def assert_has_learnt(rows):
        laws = [
            posterior(contexts, rewards, 1, prior_sd**2 * np.eye(2))
            for (contexts, rewards), prior_sd in zip(rows, PRIOR_SDS, strict=True)
        ]
        means = np.array([context @ mean for mean, _ in laws])
        variances = [context @ covariance @ context for _, covariance in laws]
        assert agent.summary(context)["pulls"].tolist() == [len(x) for x, _ in rows]
        assert_values_follow(agent, means, np.diag(variances), context)

    agent, context = load("pools"), np.array([1.0, 2.0])
    rows = [(MANY_CONTEXTS, MANY_REWARDS), (CONTEXTS[:9], REWARDS[:9]), (CONTEXTS[:0], REWARDS[:0])]
    assert_has_learnt(rows)

    for arm in "abc":
        agent.update_batch([arm] * 20, REWARDS[-20:], CONTEXTS[-20:])
    assert_has_learnt([(np.vstack([x, CONTEXTS[-20:]]), np.r_[y, REWARDS[-20:]]) for x, y in rows])


def test_an_agent_that_knew_no_shapes_keeps_its_constants():
    agent = pb.Agent.load(FOLDER / "format_2_unstarted.zip", agents.regression)
    assert_values_follow(agent, np.zeros(3), np.diag(PRIOR_SDS) ** 2, np.array([1.0, 0.0]))


def test_a_joint_model_with_added_and_removed_arms():
    agent = load("changed_arms")
    assert agent.arms == ["a", "c", "d"]
    agent.add_arm("b")
    assert_values_follow(agent, *posterior(one_hot(ARMS, "abcd"), REWARDS, COUNTS, SIBLINGS_PRIOR))


def test_a_plug_in_and_a_policy_carry_on_from_their_saved_state():
    agent, twin = load("plug_in"), agents.plug_in()
    assert [agent.select() for _ in range(3)] == ["b", "c", "a"]
    counted = [x.posterior(1, 1).sample_stats["draws"].values.tolist() for x in (agent, twin)]
    assert counted[0] == counted[1]
    mean, covariance = posterior(one_hot(ARMS), REWARDS, COUNTS, np.eye(3))
    for arm, draws in enumerate(agent.draw(size=3000).T):
        assert_follows(draws, stats.norm(mean[arm], np.sqrt(covariance[arm, arm])))


def test_a_window_goes_on_sliding():
    agent = load("window")
    assert agent.summary()["pulls"].tolist() == [60, 30, 30]
    assert_values_follow(agent, *posterior(one_hot(ARMS[-50:]), REWARDS[-50:], 1, np.eye(3)))

    agent.update_batch(["b"] * 30, -REWARDS[:30])
    arms, rewards = np.append(ARMS[-20:], ["b"] * 30), np.append(REWARDS[-20:], -REWARDS[:30])
    assert_values_follow(agent, *posterior(one_hot(arms), rewards, 1, np.eye(3)))


def weights_after(changes):
    """What each row still counts for, by the rules in docs/forgetting.md."""
    numbers, weights = 1 + np.arange(len(SHIFTING_ARMS)), np.ones(len(SHIFTING_ARMS))
    for arm, first, noticed in changes:
        is_own = arm == SHIFTING_ARMS
        weights[numbers < first] *= np.where(is_own, 0, 0.15)[numbers < first]
        weights[is_own & (first <= numbers) & (numbers <= noticed)] *= 0.3
    return weights


@pytest.mark.parametrize(
    ("name", "prior", "changes"),
    [
        ("watching", np.eye(3), [["a", 75, 85]]),
        ("watching_jointly", SIBLINGS_PRIOR[:3, :3], [["a", 75, 85], ["a", 87, 119]]),
    ],
    ids=["each arm", "joint"],
)
def test_changes_that_were_found_stay_forgotten(name, prior, changes):
    agent = load(name)
    assert agent.changes().values.tolist() == changes
    rows = one_hot(SHIFTING_ARMS), SHIFTING_REWARDS, weights_after(changes)
    assert_values_follow(agent, *posterior(*rows, prior))


@pytest.mark.parametrize("name", ["watching", "watching_jointly"])
def test_evidence_of_a_change_from_before_the_save_still_counts(name):
    agent = load(name)
    # No row counts for more than a factor of 20, so these two alone cannot reach odds of 1,000.
    with pytest.warns(pb.forgetting.ChangeWarning, match="Arm 'b'"):
        agent.update_batch(["b", "b"], [-4.0, -4.0])
    assert agent.changes()["observation"].iloc[-1] <= len(SHIFTING_ARMS)


def test_all_that_a_service_keeps():
    agent = pb.Agent.load(FOLDER / "format_2_service.zip", agents.towns)
    assert agent.report("waiting", 1.0, now=2) and not agent.report("settled", 1.0, now=2)
    assert agent.log()["reward"].tolist() == [3, 1]
    weights = np.append(COUNTS / 2 * (np.arange(120) % 2), [1, 1]) * 0.5 ** (
        np.arange(122)[::-1] / 50
    )
    precision = 1 + weights.sum()
    law = stats.norm(weights @ np.append(REWARDS, [3, 1]) / precision, precision**-0.5)
    assert_follows(agent.draw({"town": "b"}, size=3000)[:, 0], law)
    assert agent.summary({"town": "b"})["p_qualifies"].item() == 1


def test_decisions_that_were_learnt_out_of_turn_count_once(tmp_path):
    pb.Agent.load(FOLDER / "format_2_waiting.zip").save(tmp_path / "again")
    for path in (FOLDER / "format_2_waiting.zip", tmp_path / "again"):
        agent, context = pb.Agent.load(path), {3: 1.0, 5: 1.0}
        assert agent.waiting()[["id", 5]].to_numpy().tolist() == [[1, 0.5], [3, 1.5], [5, 2.5]]
        assert agent.log()["matured"].tolist() == [True, False, False]
        assert "no fair sample" in str(agent.best_arm(context=context))
        assert agent.report(3, 1.0, now=10**6) and agent.expire(10**9) == 2
        assert agent.best_arm(context=context).objection is None
        x, y = np.column_stack([np.ones(6), np.arange(6) / 2]), np.array([2, 0, 2, 1, 2, 0])
        covariance = np.linalg.inv(np.eye(2) + x.T @ x)
        law = stats.norm((covariance @ x.T @ y).sum(), covariance.sum() ** 0.5)
        assert_follows(agent.draw(context, size=3000)[:, 0], law)
