"""The stateful face: labels, checks on input, atomic updates and compilation."""

import subprocess
import sys

import arviz
import numpy as np
import pandas
import pytest

import ppl_bandits as pb

ARMS = ["red", "green", "blue"]


def clicks(**options):
    return pb.Agent(pb.families.Bernoulli(), ARMS, sampler="exact", **{"seed": 0} | options)


def linear():
    agent = pb.Agent(pb.families.LinearGaussian(), ARMS, sampler="exact", seed=0)
    agent.update("red", 1.0, [1.0, 2.0])
    return agent


def future(agent, *context):
    chosen = []
    for _ in range(10):
        chosen.append(agent.select(*context))
        agent.update(chosen[-1], 1, *context)
    return repr(agent), chosen, agent.draw(*context, seed=0).tolist()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a: a.update_batch(["red", "gren"], [1, 0]), "Row 1: 'gren'.*Did you mean 'green'"),
        (lambda a: a.update_batch(["red"] * 3, [1, 0, 0.5]), "Row 2: The reward 0.5 is outside"),
        (lambda a: a.update_batch(["red"] * 3000, [0] * 2999 + [2]), "Row 2999: The reward 2 "),
        (lambda a: a.update_batch(["red"] * 2, [1, np.nan]), "Row 1: The reward nan is missing"),
        (lambda a: a.update_batch(["red"] * 2, [1]), "one entry for each entry of arms"),
        (lambda a: a.update_batch(["red"] * 2, [1, 1], counts=[1, -1]), "Row 1: count = -1"),
        (lambda a: a.update_batch(["red"], [1], counts=[0.5]), "not a whole number"),
        (lambda a: a.update_batch(["red"], [1], counts=[2**54]), "at most 9,007,199,254,740,992"),
        (lambda a: a.update_batch("red", [1]), "list of arms"),
        (lambda a: a.update("red", np.inf), "not finite"),
        (lambda a: a.update("red", "1"), "must be numeric"),
        (lambda a: a.update("red", None), "takes 'reward'"),
        (lambda a: a.update("red", [1, 0]), "Each reward must .*\\(2,\\)"),
        (lambda a: a.update(0, 1), "0 is not an arm"),
        (lambda a: a.update("red", 1, [1.0]), "no argument named 'context'"),
        (lambda a: a.select(among=[]), "among is empty"),
        (lambda a: a.select(among=["red", "red"]), "twice"),
        (lambda a: a.draw(size=0), "size must be"),
    ],
)
@pytest.mark.parametrize("earlier_rows", [0, 1])
def test_bad_input_is_named_and_changes_nothing(call, cause, earlier_rows):
    agent, untouched = clicks(), clicks()
    for each in (agent, untouched):
        each.update_batch(["red"] * earlier_rows, [1] * earlier_rows)
    with pytest.raises((ValueError, TypeError), match=cause):
        call(agent)
    assert future(agent) == future(untouched)


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        ([1.0, np.nan], "context\\[1\\] = nan is not finite"),
        ([1.0, 2.0, 3.0], "must have shape \\(2,\\)"),
        ([1.0, [2.0]], "equal length"),
        ({"x": [1.0, 2.0]}, "must be an array"),
        (None, "takes 'context'"),
    ],
)
def test_bad_contexts(context, cause):
    agent = linear()
    for call in (agent.select, agent.draw, lambda context: agent.update("red", 1, context)):
        with pytest.raises(ValueError, match=cause):
            call(context)
    assert future(agent, [1, 1]) == future(linear(), [1, 1])


def test_a_refused_first_row_does_not_fix_the_shapes():
    agent = pb.Agent(pb.families.LinearGaussian(), ARMS, sampler="exact", seed=0)
    with pytest.raises(ValueError, match="not finite"):
        agent.update("red", np.inf, [1.0, 2.0, 3.0])
    agent.update("red", 1.0, [1.0, 2.0])
    assert future(agent, [1, 1]) == future(linear(), [1, 1])


def test_a_reward_too_large_to_compute_with_is_refused():
    with pytest.raises(ValueError, match="not finite. If it is a legitimate value"):
        linear().update("red", 1e200, [1.0, 2.0])
    agent = pb.Agent(pb.families.LinearGaussian(), ARMS, example={"context": [1.0, 2.0]})
    with pytest.raises(ValueError, match="not finite. If it is a legitimate value"):
        agent.update("red", 1e200, [1.0, 2.0])


@pytest.mark.parametrize("arms", [0, [], ["a", "a"], [0.5], "abc", [None], True])
def test_bad_arms(arms):
    with pytest.raises((ValueError, TypeError), match="arm"):
        pb.Agent(pb.families.Bernoulli(), arms)


def test_labels_and_data_may_come_from_numpy_or_pandas():
    frame = pandas.DataFrame({"arm": ["blue", "red"], "click": [True, False]}, index=[7, 3])
    ours, plain = clicks(), clicks()
    ours.update_batch(frame["arm"], frame["click"])
    ours.update(np.str_("red"), np.float64(1))
    plain.update_batch(["blue", "red"], [1, 0])
    plain.update("red", 1)
    assert future(ours) == future(plain)


def test_select_follows_the_chance_of_being_best():
    agent = clicks()
    agent.update("red", 1)
    # Beta(2, 1) beats two uniform draws with chance 1/2, and one with chance 2/3.
    for among, chance in [(None, 1 / 2), (["blue", "red"], 2 / 3), (["red"], 1)]:
        share = np.mean([agent.select(among=among) == "red" for _ in range(2000)])
        assert abs(share - chance) <= 4.4 * np.sqrt(chance * (1 - chance) / 2000)


def test_looks_differ_unless_seeded():
    agent = clicks()
    assert (agent.draw() != agent.draw()).all()
    assert (agent.draw(seed=1) == agent.draw(seed=1)).all()
    assert (clicks(seed=None).draw() != clicks(seed=None).draw()).all()


def test_posterior_is_a_tree_that_arviz_can_summarise_and_save(tmp_path):
    agent = clicks()
    agent.update_batch(["green"] * 2, [0, 1], counts=[10, 90])
    tree = agent.posterior(draws=300, chains=3)
    assert dict(tree.posterior["rate"].sizes) == {"chain": 3, "draw": 300, "arm": 3}
    assert arviz.summary(tree).loc["rate[green]", "r_hat"] < 1.02
    tree.to_netcdf(tmp_path / "posterior.nc")
    green = arviz.from_netcdf(tmp_path / "posterior.nc").posterior["rate"].sel(arm="green")
    assert green.mean() == pytest.approx(91 / 102, abs=4.4 * 0.031 / 30)


def test_a_second_agent_on_the_same_model_compiles_nothing(compilations):
    future(clicks())
    del compilations[:]
    future(clicks(seed=1))
    assert compilations == []


def test_importing_loads_nothing_heavy_and_sets_no_option():
    script = """
import sys, ppl_bandits as pb
assert not {"jax", "numpyro", "arviz"} & set(sys.modules)
import jax, numpyro
before = dict(jax.config.values)
for name in pb.__all__:
    getattr(pb, name)
assert {name: jax.config.values[name] for name in before} == before
assert not jax.live_arrays()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["Agent", "SGLD"])
def test_importing_arviz_first_leaves_numpyro_whole(name):
    script = f"import arviz, ppl_bandits as pb; pb.{name}; import numpyro; numpyro.factor('f', 0.0)"
    subprocess.run([sys.executable, "-c", script], check=True)
