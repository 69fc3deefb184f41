"""An agent is judged by what it maximises."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest

import ppl_bandits as pb
from ppl_bandits.agent.access import experiment_of
from ppl_bandits.analysis.logs.sources import Reading
from ppl_bandits.analysis.off_policy import earnings
from ppl_bandits.analysis.off_policy.agent_rows import AgentRows
from ppl_bandits.analysis.off_policy.logged import Names, read_logged
from ppl_bandits.cli import model_file
from tests.checks import SIGMAS
from tests.test_gallery import PriorCentre

pytestmark = pytest.mark.filterwarnings("error::ppl_bandits.evaluation.OverlapWarning")
GALLERY = Path(__file__).parents[2] / "models"
PRICES = """
import numpyro
import numpyro.distributions as dist

arms, arm_params = ["cheap", "dear"], {"price": [10.0, 40.0]}

def model(reward, price):
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
    numpyro.deterministic("value", price * rate)
"""


def sales(reward, price):
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
    numpyro.deterministic("value", price * rate)


def sales_log(size, seed=0):
    rng = np.random.default_rng(seed)
    arms = rng.choice(["cheap", "dear"], size)
    bought = 1 * (rng.random(size) < np.where(arms == "cheap", 0.3, 0.15))
    log = pandas.DataFrame({"arm": arms, "reward": bought, "probability": 0.5})
    return log.assign(paid=bought * np.where(arms == "cheap", 10, 40))


def worth_of(agent, log, context=None):
    """What `evaluate` and `replay` take each row to have earned."""
    log = log if isinstance(log, Path) else pandas.DataFrame(log).assign(probability=0.5)
    logged = read_logged(log, Names("arm", "reward", "probability", context), Reading())
    own = AgentRows.of(logged, now := experiment_of(agent))
    return earnings.of_agent(own.ready(now, logged), logged, own).tolist()


def idle(model, arms=1, **options):
    return pb.Agent(model, arms, sampler=PriorCentre(), **options)


def test_the_dearer_price_that_earns_more_is_better(run, tmp_path):
    agent = pb.Agent(sales, ["cheap", "dear"], arm_params={"price": [10.0, 40.0]}, seed=0)
    agent.update_batch(*sales_log(2000, 1)[["arm", "reward"]].T.to_numpy().tolist())
    result = pb.evaluate(agent, log := sales_log(4000))
    assert result.status == "better" and result.logged == pytest.approx(log["paid"].mean())
    assert abs(result.estimate - 6) < SIGMAS * 40 * (0.15 * 0.85 / 2000) ** 0.5
    replayed = pb.replay(agent, log[:400]).mean_reward.item()
    assert replayed == pytest.approx(log[:400].query("arm == 'dear'")["paid"].mean(), rel=0.05)
    assert pb.evaluate(agent, log, value="reward").status == "worse"
    assert pb.evaluate("dear", log, value="paid").status == "better"

    log.to_csv(path := tmp_path / "log.csv")
    (tmp_path / "prices.py").write_text(PRICES)
    models = "--model", tmp_path / "prices.py", "--model", "bernoulli", "--json"
    status, _, error = run("evaluate", path, *models)
    assert status == 2 and "maximise different things" in " ".join(error.split())
    first, second = json.loads(run("evaluate", path, *models, "--value", "paid")[1])["models"]
    assert (first["status"], second["status"]) == ("better", "worse")


@pytest.mark.parametrize(
    ("name", "rewards", "worths"),
    [
        ("revenue", [(1, 9.5), (0, np.nan), (1, 31.25), (0, 0)], [9.5, 0, 31.25, 0]),
        ("refunds", [(1, 0), (1, 0), (1, 1), (0, np.nan)], [20, 25, 0, 0]),
        ("ratings", [0, 4, 2, 1], [1, 5, 3, 2]),
        ("waiting_times", [6.9, 7.0, 7.1, 14.0], [1, 1, 0, 0]),
        ("log_concave", [[1, 0, 0], [0, 2, 0], [0, 0, -1], [1, 1, 1]], [0.5, 0.6, -0.2, 1]),
    ],
)
def test_the_worth_of_a_gallery_models_own_log(name, rewards, worths, tmp_path):
    names, settings = model_file.read(GALLERY / f"{name}.py")
    agent = idle(names["model"], names["arms"], **settings)
    keys = settings.get("example", {}).get("reward")
    for row, reward in enumerate(rewards):
        made = agent.decide(among=[agent.arms[row % 3]])
        agent.report(
            made.id, dict(zip(keys, reward, strict=True)) if type(keys) is dict else reward
        )
    agent.log().to_csv(tmp_path / "log.csv")
    for log in (agent.log(), tmp_path / "log.csv"):
        assert worth_of(agent, log) == pytest.approx(worths, rel=1e-6)


def test_a_price_may_come_from_the_context_and_features_may_be_large():
    def discounted(context, reward):
        w = numpyro.sample("w", dist.Normal(0, 1e-4))
        chance = dist.Bernoulli(logits=w * context["income"])
        numpyro.sample("reward", chance, obs=reward)
        numpyro.deterministic("value", (context["price"] - 2) * chance.probs - 0.5)

    log = {"arm": 0, "reward": [1, 1, 0], "income": [55e3, 9e4, 1e3], "price": [10, 2, 7.5]}
    assert worth_of(idle(discounted), log, ["income", "price"]) == [7.5, -0.5, -0.5]
    # With no income the model is sure of the chance, and a sale would count for nothing.
    with pytest.raises(ValueError, match="row 0: .* cannot be worked out"):
        worth_of(idle(discounted), log | {"income": [0, 1, 1]}, ["income", "price"])


def test_with_no_value_a_row_earns_what_the_site_observes():
    def logarithmic(reward):
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        numpyro.sample("reward", dist.Normal(mean, 1), obs=jnp.log(reward))

    found = worth_of(idle(logarithmic), {"arm": 0, "reward": [1, 10, 0.5]})
    assert found == pytest.approx(np.log([1, 10, 0.5]))


def test_a_discrete_latent_does_not_hide_the_worth():
    def spending(reward):
        premium = numpyro.sample("premium", dist.Normal(2, 1))
        with numpyro.plate("rows", len(reward)):
            is_keen = numpyro.sample("keen", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("reward", dist.Normal(premium * is_keen, 1), obs=reward)
            numpyro.deterministic("value", 2 * premium * is_keen)

    assert worth_of(idle(spending), {"arm": 0, "reward": [1, -0.25]}) == [2, -0.5]


def wary(reward):
    mean = numpyro.sample("mean", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.LogNormal(0, 1))
    numpyro.sample("reward", dist.Normal(mean, spread), obs=reward)
    numpyro.deterministic("value", mean - 0.01 * spread)


def censored(reward, limit=None):
    rate = numpyro.sample("rate", dist.LogNormal(-3, 0.3))
    wait = dist.Exponential(rate)
    numpyro.sample("paid", wait.mask(reward < 14), obs=reward)
    numpyro.factor("still_open", jnp.where(reward < 14, 0, -14 * rate))
    numpyro.deterministic("value", -wait.mean if limit is None else wait.cdf(limit))


def censored_too_soon(reward):
    censored(reward, 30.0)


def only_in_float32(reward):
    rate = numpyro.sample("rate", dist.Exponential(1))
    mean, _ = jax.lax.scan(lambda x, _: (x * rate, None), jnp.float32(1), length=2)
    numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)
    numpyro.deterministic("value", 3 * mean)


@pytest.mark.parametrize(
    ("model", "row"), [(wary, 0), (only_in_float32, 0), (censored, 1), (censored_too_soon, 1)]
)
def test_a_worth_that_the_outcomes_do_not_show_needs_a_column(model, row):
    with pytest.raises(ValueError, match=f"row {row}: .* cannot be worked out .* value="):
        worth_of(idle(model), {"arm": 0, "reward": [3.0, 14.0]})


def test_a_removed_arm_keeps_its_price_and_a_strange_one_has_none():
    agent = idle(sales, [*"abc"], arm_params={"price": [10.0, 40.0, 5.0]})
    agent.remove_arm("b")
    assert worth_of(agent, {"arm": [*"abc"], "reward": 1}) == [10, 40, 5]
    with pytest.raises(ValueError, match="row 1: The agent has no arm 'z'.* value="):
        worth_of(agent, {"arm": [*"az"], "reward": 1})
    names, _ = model_file.read(GALLERY / "ratings.py")
    assert worth_of(idle(names["model"], 2), {"arm": [0, 9], "reward": [1, 3]}) == [2, 4]


def test_a_label_has_no_model_and_asks_which_outcome_counts():
    log = {"arm": [0, 1], "reward.bought": 1, "reward.amount": 9.5, "probability": 0.5}
    with pytest.raises(ValueError, match=r"no column 'reward'.*'reward.amount'.* value="):
        pb.evaluate(0, log)
