"""Long ids keep their digits, from whatever frame an agent is given."""

from decimal import Decimal

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import polars
import pytest

import ppl_bandits as pb
from ppl_bandits.agent import segments

FIRST = 123_456_789_012_345_678
IDS = [FIRST, FIRST + 1, None, FIRST]


def decimals(ids):
    return [x and Decimal(x) for x in ids]


def arrow(name, values, *kind):
    pyarrow = pytest.importorskip("pyarrow")
    return pyarrow.table({name: pyarrow.array(values, *kind)})


def in_pandas(dtype):
    return lambda name, ids: pandas.DataFrame({name: pandas.array(ids, "Int64")}).astype(dtype)


def in_polars(dtype):
    return lambda name, ids: polars.DataFrame({name: ids}).cast(dtype)


FORMS = {
    "lists": lambda name, ids: {name: ids},
    "lists with NaN": lambda name, ids: {name: [x or np.nan for x in ids]},
    "records": lambda name, ids: [{name: x} for x in ids],
    "pandas": in_pandas("Int64"),
    "pandas unsigned": in_pandas("UInt64"),
    "pandas category": lambda name, ids: pandas.DataFrame(
        {name: pandas.Categorical(ids, categories=sorted({*ids} - {None}))}
    ),
    "pandas decimals": lambda name, ids: pandas.DataFrame({name: decimals(ids)}),
    "pandas on arrow": lambda name, ids: arrow(name, ids).to_pandas(types_mapper=pandas.ArrowDtype),
    "polars": in_polars(polars.Int64),
    "polars wide": in_polars(polars.Int128),
    "polars decimals": in_polars(polars.Decimal(38, 2)),
    "polars series": lambda name, ids: {name: polars.Series(ids)},
    "arrow": arrow,
    "arrow decimals": lambda name, ids: arrow(name, decimals(ids)),
}


def agent_of(categories, **options):
    model = pb.families.LinearGaussian()
    return pb.Agent(model, ["a"], sampler="exact", categories=categories, seed=0, **options)


def levels(agent):
    return list(agent._now.categories["site"].codes)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_long_ids_are_levels_of_their_own(tmp_path, form, is_stored):
    agent = agent_of({"site": 3}, **{"storage": tmp_path / "agent.db"} if is_stored else {})
    agent.update_batch(["a"] * 4, [5, -5, 0, 5], FORMS[form]("site", IDS), counts=[1000] * 4)
    means = [agent.draw({"site": x}, size=100).mean() for x in IDS[:3]]
    np.testing.assert_allclose(means, [5, -5, 0], atol=0.1)
    assert levels(agent) == [str(FIRST), str(FIRST + 1)]


@pytest.mark.parametrize("form", [x for x in FORMS if x != "records"])
def test_long_ids_are_arms_of_their_own(form):
    def column(ids):
        return FORMS[form]("arm", ids)["arm"]

    agent = pb.Agent(pb.families.Bernoulli(), column(IDS[:2]), sampler="exact")
    agent.update_batch(column([FIRST + 1, FIRST, FIRST + 1]), [0, 1, 1])
    assert agent.summary()["pulls"].to_dict() == {FIRST: 1, FIRST + 1: 2}
    with pytest.raises(ValueError, match="Row 2: .* is not an arm"):
        agent.update_batch(column(IDS), [1] * 4)
    assert levels(agent_of({"site": column(IDS[:2])})) == [str(FIRST), str(FIRST + 1)]


def test_ids_that_came_rounded_are_refused():
    agent = pb.Agent(pb.families.Bernoulli(), [2**60, 2**60 + 1, 17], sampler="exact")
    agent.update_batch([17.0], [1])
    with pytest.raises(ValueError, match="rounded to a float"):
        agent.update_batch(np.array([2**60 + 1], float), [1])
    for site in (float(FIRST), str(float(FIRST))):
        with pytest.raises(ValueError, match="'site' has been rounded to a float"):
            agent_of({"site": 3}).update("a", 1, {"site": site})


@pytest.mark.parametrize("size", [1, 3, 9])
def test_spellings_of_a_level_are_one_in_any_batches(size):
    sites = ["17.0", 17, "Plan B", " Plan\xa0B", "017", True, "TRUE", "17.00", "17"]
    agent = agent_of({"site": 9})
    for start in range(0, len(sites), size):
        agent.update_batch(["a"] * size, [1] * size, {"site": sites[start : start + size]})
    assert levels(agent) == ["17.0", "Plan B", "017", "True", "17.00"]


def test_levels_that_are_listed_apart_stay_apart():
    agent = agent_of({"site": ["1", "1.0"]})
    agent.update_batch(["a"] * 2, [5, -5], {"site": ["1", "1.0"]}, counts=[1000] * 2)
    means = [agent.draw({"site": x}, size=100).mean() for x in ("1", "1.0")]
    np.testing.assert_allclose(means, [5, -5], atol=0.1)


def test_segments_keep_long_ids_apart():
    for contexts, by in [({"user": polars.Series(IDS)}, "user"), (None, polars.Series(IDS))]:
        assert segments.keys_of(contexts, by).iloc[:, 0].tolist() == IDS


def test_a_log_keeps_long_ids_among_which_one_is_missing():
    def model(context, reward):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        numpyro.sample("reward", dist.Bernoulli(rate * context["x"]), obs=reward)

    agent = pb.Agent(model, 2, seed=0)
    agent.select({"x": 1.0})
    for user in IDS:
        agent.report(agent.decide({"x": 1.0, "user": user}).id, 1)
    assert agent.log()["user"].tolist() == IDS
