import json
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import polars
import pytest
from scipy import stats

import ppl_bandits as pb
from benchmarks import bandit_logs
from ppl_bandits.analysis.off_policy import estimators
from ppl_bandits.evaluation import OverlapWarning
from tests.checks import SIGMAS

pytestmark = pytest.mark.filterwarnings("error::ppl_bandits.evaluation.OverlapWarning")


def linear_log(size, seed=0):
    """Arm a earns 10 + 2x and b earns 10 - 2x. The logger leans to a where x is low."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    is_a = rng.random(size) < (chance := np.where(x < 0, 0.7, 0.4))
    columns = {"arm": np.where(is_a, "a", "b"), "probability": np.where(is_a, chance, 1 - chance)}
    reward = 10 + np.where(is_a, 2, -2) * x + 0.5 * rng.normal(size=size)
    return pandas.DataFrame(columns | {"reward": reward, "one": 1.0, "x": x})


def linear_agent(log=None, **options):
    agent = pb.Agent(
        pb.families.LinearGaussian(10, 0.5), ["a", "b"], sampler="exact", seed=0, **options
    )
    if log is not None:
        agent.update_batch(log["arm"], log["reward"], log[["one", "x"]])
    return agent


def assert_near(result, truth):
    assert abs(result.estimate - truth) < SIGMAS * (result.upper - result.lower) / 3.92


def test_the_plain_estimates_by_hand():
    log = {"arm": [*"abab"], "reward": [1, 0, 3, 5], "probability": [0.5, 0.5, 0.25, 0.75]}
    with pytest.warns(OverlapWarning, match="worth only about"):
        result = pb.evaluate("a", log)
    assert result.table.loc[["ips", "snips"], "estimate"].tolist() == pytest.approx(
        [14 / 4, 14 / 6]
    )
    assert result.effective_rows == pytest.approx(36 / 20) and result.logged == 2.25
    assert result.table.loc["dr"].tolist() == [result.estimate, result.lower, result.upper]


@pytest.mark.parametrize("floor", [1 / 3, 0.02, 0])
def test_the_interval_covers_on_a_learning_agents_log(floor):
    warnings.simplefilter("ignore", OverlapWarning)
    logs = bandit_logs.logs(count := 150, 1000, floor)
    for arm in (0, 2):
        results = [pb.evaluate(arm, logs.at(i)) for i in range(count)]
        misses = sum(not x.lower <= bandit_logs.RATES[arm] <= x.upper for x in results)
        assert stats.binom.sf(misses - 1, count, 0.05) > 1e-3
        assert not any("chances do not fit" in x.verdict for x in results)
    plain = [x.table.loc["ips"] for x in results]
    if floor:
        widths = [np.median([x.upper - x.lower for x in own]) for own in (results, plain)]
        assert widths[0] < 1.5 * widths[1]
    else:
        assert np.mean([x.lower <= 0.2 <= x.upper for x in plain]) < 0.85


@pytest.mark.parametrize("floor", [0, 0.25])
def test_an_agents_model_narrows_the_interval(floor, tmp_path):
    agent, log = linear_agent(linear_log(3000, 1), floor=floor), linear_log(6000)
    before = agent.draw([1, 0], seed=0)
    result = pb.evaluate(agent, log)
    assert_near(result, 10 + (1 - 2 * floor) * 2 * (2 / np.pi) ** 0.5)
    widths = result.table["upper"] - result.table["lower"]
    assert widths["dr"] < widths["ips"] / 4 and result.status == "better"
    assert (agent.draw([1, 0], seed=0) == before).all()
    log.to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    for same in (tmp_path / "log.csv", polars.DataFrame(log.to_dict("list"))):
        assert pb.evaluate(agent, same).estimate == pytest.approx(result.estimate)
    result.to_html(tmp_path / "page.html")
    assert "The policy beats what was logged" in (tmp_path / "page.html").read_text("utf-8")


def test_no_prediction_has_seen_its_own_row(monkeypatch):
    seen, means = [], estimators.Means.of
    monkeypatch.setattr(estimators.Means, "of", lambda x: seen.extend(x.blocks()) or means(x))
    agent, log = linear_agent(linear_log(300, 1)), linear_log(700)
    for policy in (agent, "a"):
        for changed in (log, log.assign(reward=log["reward"] + 99 * (log.index >= 300))):
            pb.evaluate(policy, changed)
        for name in ("fitted", "overall"):
            first, second = (getattr(x, name) for x in seen[-2:])
            assert (first[:301] == second[:301]).all() and (first != second).any()


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    log = linear_log(1000).assign(user_id=np.arange(1000) % 90)
    whole = pb.evaluate("a", log)
    monkeypatch.setattr(estimators, "_BLOCK", 37)
    in_blocks = pb.evaluate("a", log)
    assert in_blocks.table.to_numpy() == pytest.approx(whole.table.to_numpy())
    assert in_blocks.gain == pytest.approx(whole.gain)


def test_chances_for_each_row_and_a_worse_policy():
    log = linear_log(6000)
    result = pb.evaluate((log["arm"] == "a") == (log["x"] < 0), log)
    assert_near(result, 10 - 2 * (2 / np.pi) ** 0.5)
    assert result.status == "worse" and "does worse" in repr(result)
    same = pb.evaluate(log["probability"], log)
    assert same.status == "unclear" and same.findings == ()


def shop(context, arm_context, reward, levels):
    taste = numpyro.sample("taste", dist.Normal(0, 2).expand([levels["town"]]))
    numpyro.sample("reward", dist.Normal(taste[context["town"]] * arm_context, 0.3), obs=reward)


def test_it_reads_an_agents_log_with_text_and_candidates(tmp_path):
    def new(**options):
        return pb.Agent(shop, [*"abc"], categories={"town": 2}, seed=0, **options)

    def serve(agent, rounds):
        for t in range(rounds):
            town, among, features = "ns"[t % 2], [[*"ab"], [*"cba"]][t % 3 == 0], [1.0, -1.0, 0.0]
            made = agent.decide(
                {"town": town}, among=among, arm_context=features[: len(among)], now=t
            )
            mean = (1 if town == "n" else -1) * features[among.index(made.arm)]
            if t % 50:
                agent.report(made.id, rng.normal(mean, 0.3), now=t)
        agent.expire(10**6)
        return agent

    rng = np.random.default_rng(0)
    log, taught = serve(new(policy="uniform", timeout=9), 600).log(), serve(new(), 60)
    log.to_csv(tmp_path / "log.csv", index=False)
    for given in (log, tmp_path / "log.csv"):
        with pytest.warns(OverlapWarning, match="12 decisions expired"):
            assert_near(pb.evaluate(taught, given), 1)
            assert pb.replay(new(), given).mean_reward > 0.85
    with pytest.warns(OverlapWarning, match="has learnt from rows of this log"):
        pb.evaluate(taught, taught.log())


def test_a_policy_that_goes_where_the_log_never_went():
    log = linear_log(4000)
    log = log.assign(
        arm=log["arm"].where(log["x"] < 0, "b"),
        probability=log["probability"].where(log["x"] < 0, 1),
    )
    with pytest.warns(OverlapWarning, match=r"never went, in about (4[5-9]|5[0-5])%"):
        result = pb.evaluate("a", log)
    assert result.lower < 10 < result.upper and result.status == "unclear"
    with pytest.warns(OverlapWarning, match="none of the policy's choices"):
        assert np.isnan(pb.evaluate("z", log).estimate)
    with pytest.warns(OverlapWarning, match="chances are probably wrong"):
        pb.evaluate("b", log.assign(probability=0.3))


@pytest.mark.parametrize("call", [pb.evaluate, pb.replay])
@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("probability", 0),
        ("probability", 1.5),
        ("probability", np.nan),
        ("reward", np.nan),
        ("x", np.nan),
    ],
)
def test_a_bad_cell_is_named(call, column, value):
    log = linear_log(200).assign(probability=0.5)
    log.loc[57, column] = value
    with pytest.raises(ValueError, match="row 57"):
        call(linear_agent(), log, context=["one", "x"])


def test_replay_agrees_with_a_simulation_on_a_lopsided_log():
    rng, rates = np.random.default_rng(0), np.array([0.2, 0.6])
    arms = 1 * (rng.random(4000) < 0.1)
    log = {
        "arm": arms,
        "reward": rng.random(4000) < rates[arms],
        "probability": np.array([0.9, 0.1])[arms],
    }
    agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact", floor=0.25)
    result = pb.replay(agent, log, runs=4)
    regret = pb.simulate(agent, pb.envs.Bernoulli(rates), horizon=400, runs=50).regret[:, -1].mean()
    assert abs(result.mean_reward.mean() - (0.6 - regret / 400)) < SIGMAS * 0.5 / 400**0.5
    assert abs(result.used - 400).max() < SIGMAS * 20 and len(set(result.used.values)) > 1
    assert result.equals(pb.replay(agent, log, runs=4)) and agent.summary()["pulls"].sum() == 0
    agent = pb.Agent(pb.families.Bernoulli(), 3, sampler="exact")
    with pytest.warns(OverlapWarning, match="arms that the log never served"):
        pb.replay(agent, log)


def test_the_command_ranks_models(run, tmp_path):
    linear_log(3000).drop(columns="one").to_csv(path := tmp_path / "log.csv", index=False)
    models = [
        "gaussian(prior_sd=20)",
        "linear-gaussian(prior_sd=20)",
        "linear-gaussian(prior_sd=30)",
    ]
    options = [part for model in models for part in ("--model", model)]
    status, out, error = run(
        "evaluate", path, *options, "--context", "x", "--json", "--html", tmp_path / "a.html"
    )
    assert status == 0, error
    first, second, last = json.loads(out)["models"]
    assert first["lower"] < 11.6 < first["upper"] and first["status"] == "better"
    assert second["behind_lower"] < 0 < second["behind_upper"]
    assert last["model"] == models[0] and last["behind_lower"] < -1.6 < last["behind_upper"] < -1
    assert "is not clearly ahead of linear" in run("evaluate", path, *options, "--context", "x")[
        1
    ].replace("\n", " ").replace("  ", " ")
    status, _, error = run("evaluate", path, "--model", "bernoulli")
    assert status == 2 and "With bernoulli: log.csv: line 2: The reward" in error


def test_decisions_that_have_not_matured_are_left_out_however_that_is_spelt(tmp_path):
    def written(yes, no):
        rows = [f"a,1,{row % 2},reported,{yes}" for row in range(40)]
        lines = ["arm,probability,reward,status,matured", *rows, f"a,1,1,reported,{no}"]
        (path := tmp_path / "log.csv").write_text("\n".join(lines))
        return path

    for words in [("True", "False"), ("t", "f"), ("YES", "NO"), ("1.0", "0.0")]:
        assert pb.evaluate("a", written(*words)).rows == 40
    with pytest.raises(ValueError, match="2: the column 'matured' must be true or false"):
        pb.evaluate("a", written("WAHR", "FALSCH"))
