"""What the pools of many arms cost: idle ones little, and removed ones nothing."""

import numpy as np
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.model.program import Program
from ppl_bandits.smc import tempering
from ppl_bandits.smc.weights import effective_share
from tests.checks import assert_follows, assert_share
from tests.pools import stack_of


def loaded(arms, **options):
    agent = pb.Agent(pb.families.Gaussian(), arms, seed=0, **options)
    agent.update_batch(np.arange(arms), np.linspace(-1, 1, arms))
    return agent


def test_moves_for_age_are_no_more_with_many_arms_and_are_made_together(monkeypatch):
    batches, temper = [], tempering.temper

    def counted(rng, recipe, history, pools, **options):
        batches.append(len(pools))
        return temper(rng, recipe, history, pools, **options)

    monkeypatch.setattr(tempering, "temper", counted)
    moves = {}
    for arms in (32, 320):
        agent = loaded(arms)
        batches.clear()
        for _ in range(800):
            agent.select_batch(size=10)
        moves[arms] = sum(batches)
        assert sum(batches) > 3 * len(batches)
    # A pool of one row serves 192 decisions on average.
    assert 0.7 < moves[320] / moves[32] < 1.1 and 0.9 < moves[32] / (8000 * 32 / 192) < 1.3


@pytest.mark.parametrize("sampler", ["sgld", "exact"])
def test_removed_arms_are_not_drawn_valued_or_moved(sampler, monkeypatch):
    agent = loaded(203, sampler=sampler)
    for arm in set(range(203)) - {0, 101, 202}:
        agent.remove_arm(arm)
    widths, unguarded = set(), Program.unguarded

    def watched(program, lanes, *arguments, **options):
        widths.add(lanes[-1])
        return unguarded(program, lanes, *arguments, **options)

    monkeypatch.setattr(Program, "unguarded", watched)
    before = stack_of(agent).moved.moves if sampler == "sgld" else None
    served = [agent.select_batch(size=100)[0] for _ in range(300)]
    decision, draws = agent.decide(), agent.draw(size=2000)
    agent.rank(), agent.summary()
    assert widths == {3}
    if sampler == "sgld":
        assert np.flatnonzero(stack_of(agent).moved.moves > before).tolist() == [0, 101, 202]

    for own, mean in zip(draws.T, [-0.5, 0, 0.5], strict=True):
        assert_follows(own, stats.norm(mean, 0.5**0.5))
    exact = np.random.default_rng(0).normal([-0.5, 0, 0.5], 0.5**0.5, (10**6, 3)).argmax(axis=1)
    assert_share(np.equal(served, 202), np.mean(exact == 2))
    assert decision.probability == pytest.approx(np.mean(exact == decision.arm // 101), abs=0.1)

    agent.add_arm(50)
    assert_follows(agent.draw(size=2000)[:, 1], stats.norm((50 / 101 - 1) / 2, 0.5**0.5))


def test_segments_and_evaluation_draw_no_removed_arm(monkeypatch):
    agent = loaded(9)
    for arm in set(range(9)) - {0, 4, 8}:
        agent.remove_arm(arm)
    moved, temper = set(), tempering.temper

    def counted(rng, recipe, history, pools, **options):
        moved.update(pools if options.get("thorough") else ())
        return temper(rng, recipe, history, pools, **options)

    monkeypatch.setattr(tempering, "temper", counted)
    table = agent.segments(None, by=["everyone"])
    arms = np.arange(3000) % 9
    log = {"arm": arms, "reward": 1.0 * (arms == 8), "probability": np.full(3000, 1 / 9)}
    estimate = pb.evaluate(agent, log).estimate
    assert moved == {0, 4, 8}
    exact = np.random.default_rng(0).normal([-0.5, 0, 0.5], 0.5**0.5, (10**6, 3)).argmax(axis=1)
    assert table["p_best"].iloc[-1] == pytest.approx(np.mean(exact == 2), abs=0.04)
    assert estimate == pytest.approx(np.mean(exact == 2), abs=0.04)


def test_a_pool_that_one_row_makes_due_takes_along_those_that_nearly_are():
    rng, agent = np.random.default_rng(0), pb.Agent(pb.families.LinearGaussian(), 12, seed=0)
    agent.update(0, 0.0, np.ones(6))
    companions = 0
    for arm in rng.integers(12, size=600).tolist():
        before = stack_of(agent)
        agent.update(arm, rng.normal(), rng.normal(size=6))
        is_moved = stack_of(agent).moved.moves > before.moved.moves
        others = np.setdiff1d(np.flatnonzero(is_moved), [arm])
        assert not len(others) or is_moved[arm]
        assert (effective_share(before.weights_of(others)) < 0.4).all()
        companions += len(others)
    assert companions > 20
