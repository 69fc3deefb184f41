import copy

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import polars
import pytest
from scipy import stats

import ppl_bandits as pb
from tests.checks import assert_follows

CATEGORIES = {"country": ["de", "fr"], "site": 3}
ROWS = {"country": ["de", "fr", "it", None], "site": ["x", "<b>$y$", "x", 17]}


def model(context, reward, levels):
    assert context["site"].dtype.kind == "i"
    country = numpyro.sample("country", dist.Normal(0, 1).expand([levels["country"]]))
    site = numpyro.sample("site_effect", dist.Normal(0, 1).expand([levels["site"]]))
    mean = country[context["country"]] + site[context["site"]]
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)


def agent_with(rows=None, **options):
    agent = pb.Agent(model, ["a"], categories=CATEGORIES, seed=0, **options)
    if rows is not None:
        agent.update_batch(["a"] * 4, [3.0, -2.0, 1.0, 0.0], rows, counts=[20] * 4)
    return agent


def law_at(country, site):
    """The closed form, given the codes."""
    x = np.hstack([np.eye(3)[[0, 1, 2, 2, country]], np.eye(4)[[0, 1, 0, 2, site]]])
    covariance = np.linalg.inv(np.eye(7) + 20 * x[:4].T @ x[:4])
    mean = covariance @ x[:4].T @ np.array([60, -40, 20, 0])
    return stats.norm(x[4] @ mean, (x[4] @ covariance @ x[4]) ** 0.5)


@pytest.mark.parametrize(
    "form",
    [
        dict,
        pandas.DataFrame,
        lambda rows: pandas.DataFrame(rows).astype({"country": "category"}),
        lambda rows: pandas.DataFrame(rows).astype("string"),
        lambda rows: pandas.DataFrame(rows).to_dict("records"),
        lambda rows: polars.DataFrame(rows, strict=False),
    ],
)
def test_text_gives_the_posterior_of_its_codes(form):
    agent = agent_with(form(ROWS))
    for context, codes in [(("de", "17"), (0, 2)), ((np.nan, "new"), (2, 3))]:
        draws = agent.draw(dict(zip(CATEGORIES, context, strict=True)), size=1500)
        assert_follows(draws[:, 0], law_at(*codes))


def test_a_family_gets_a_feature_for_each_level():
    agent = pb.Agent(pb.families.LinearGaussian(), ["a"], sampler="exact", categories=CATEGORIES)
    agent.update_batch(["a"] * 4, [3.0, -2.0, 1.0, 0.0], ROWS, counts=[20] * 4)
    assert_follows(
        agent.draw({"site": 17.0, "country": "de"}, size=4000, seed=0)[:, 0], law_at(0, 2)
    )
    assert agent.posterior(10, 1).posterior["feature"].values[[0, 3]].tolist() == [
        "country=de",
        "site=x",
    ]
    assert pb.diagnose(agent, seed=0).ok


def test_only_rows_take_up_room_and_a_full_category_says_so_once(tmp_path, recwarn):
    agent = agent_with()
    for site in "pqrstu":
        agent.select({"country": "de", "site": site})
    with pytest.raises(ValueError, match="not finite"):
        agent.update("a", np.inf, {"country": "de", "site": "lost"})
    agent.update("a", 5.0, {"country": "de", "site": "x"}, weight=50)
    assert agent.posterior(10, 1).posterior["site"].values.tolist() == ["x", "(other)"]
    fresh = agent.draw({"country": None, "site": "never seen"}, size=1500)[:, 0]
    assert_follows(fresh, stats.norm(0, 2**0.5))

    agent.save(tmp_path / "agent")
    for twin in (pb.Agent.load(tmp_path / "agent", model), copy.copy(agent)):
        for site in "yzvw":
            twin.update("a", 0.0, {"country": "fr", "site": site})
        drawn = twin.posterior(100, 1).posterior
        assert drawn["site"].values.tolist() == ["x", "y", "z", "(other)"]
        assert drawn["country"].mean(("chain", "draw")).sel(country_level="de") > 2
    assert [str(x.message)[:41] for x in recwarn] == [
        "'site' has room for 3 levels, so 'v' and "
    ] * 2


def test_diagnose_takes_its_context_from_the_rows():
    report = pb.diagnose(agent_with(ROWS), draws=2000, seed=0)
    assert report.ok
    assert_follows(report.tree["posterior"]["value"].values.ravel(), law_at(2, 2))


def test_candidates_may_have_categories():
    def brands(arm_context, reward, levels):
        mean = numpyro.sample("mean", dist.Normal(0, 3).expand([levels["brand"]]))
        numpyro.sample("reward", dist.Normal(mean[arm_context["brand"]], 1), obs=reward)

    agent = pb.Agent(brands, 3, categories={"brand": 4}, seed=0)
    agent.update_batch([0, 0], [2.0, -2.0], arm_context={"brand": ["good", "bad"]}, counts=[99] * 2)
    assert agent.rank(arm_context={"brand": ["bad", "bad", "good"]}, k=1) == [2]
    new = agent.draw(arm_context=[{"brand": x} for x in "pqp"], size=1000)
    assert (new[:, 0] == new[:, 2]).all() and abs(np.corrcoef(new.T)[0, 1]) < 0.15


def dotted(context, reward):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([2]))
    numpyro.sample("reward", dist.Normal(context @ w, 1), obs=reward)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: agent_with().select({"country": "de"}), "neither context nor arm_context has"),
        (lambda: agent_with(ROWS).select({"country": "de"}), "lacks 'site'"),
        (lambda: agent_with().select([0, 1]), "as dicts or frames"),
        (lambda: agent_with().select({"country": "de", "site": 0.5}), "text or a whole number"),
        (lambda: pb.Agent(model, 1, categories={"site": ["x", "x"]}), "must be distinct"),
        (lambda: pb.Agent(model, 1, categories={"site": 10**9}), "at most 1,000,000"),
        (lambda: pb.Agent(model, 1), "only if it has categories"),
        (lambda: pb.Agent(pb.families.Gaussian(), 1, categories=CATEGORIES), "takes none"),
        (
            lambda: pb.Agent(dotted, 1, categories={"site": 3}).select({"site": "x", "age": 1}),
            "The model failed",
        ),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
