"""Stored agents: opening them again with changes, sharing them, and reading their logs."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent import lessons
from ppl_bandits.storage.database import Database
from ppl_bandits.storage.events import REWARD, Event
from ppl_bandits.storage.stored_ledger import Store
from tests.checks import SIGMAS, assert_follows
from tests.storage.databases import execute


def coins(storage, arms=("a", "b"), family=None, **options):
    family = family or pb.families.Bernoulli()
    return pb.Agent(family, list(arms), sampler="exact", storage=storage, **options)


def events(storage):
    return execute(storage, "SELECT count(*) FROM ppl_bandits_events")[0][0]


def slope(context, reward):
    w = numpyro.sample("w", dist.Normal(0, 1))
    numpyro.sample("reward", dist.Normal(w * context["x"], 1), obs=reward)


def by_town(context, reward, levels):
    mean = numpyro.sample("mean", dist.Normal(0, 1).expand([levels["town"]]))
    numpyro.sample("reward", dist.Normal(mean[context["town"]], 1), obs=reward)


def normal_law(features, rewards):
    precision = 1 + features @ features
    return stats.norm(features @ rewards / precision, precision**-0.5)


def test_a_changed_model_is_refitted_on_columns_that_the_first_never_read(storage):
    rng, agent = np.random.default_rng(0), pb.Agent(slope, ["a"], storage=storage)
    x, towns, rewards = rng.normal(size=60), rng.choice(["n", "s"], 60), rng.normal(size=60)
    requests = [
        {
            "x": x[i],
            "user": 2**62 + i,
            "town": towns[i],
            "day": date(2026, 1, 1),
            5: [None, {"deep": "<b>"}],
        }
        for i in range(40)
    ]
    for request, reward in zip(requests[:39], rewards, strict=False):
        agent.report(agent.decide(request).id, reward)
    agent.update("a", rewards[39], requests[39])
    agent.update_batch(["a"] * 20, rewards[40:], pandas.DataFrame({"x": x, "town": towns})[40:])
    assert_follows(agent.draw({"x": 1}, size=2000)[:, 0], normal_law(x, rewards))
    assert agent.log()["user"].tolist() == [2**62 + i for i in range(39)]
    assert list(agent._now.stored["context"]) == ["x"]
    first = agent.log().iloc[0]
    assert first[["town", "day", 5]].tolist() == [towns[0], "2026-01-01", [None, {"deep": "<b>"}]]

    later = pb.Agent(by_town, ["a"], categories={"town": 2}, floor=0.1, storage=storage)
    assert_follows(
        later.draw({"town": "s"}, size=2000)[:, 0], normal_law(1.0 * (towns == "s"), rewards)
    )
    # It no longer needs the column that it does not read, though the first agent does.
    later.report(later.decide({"town": "s"}).id, 1.0)
    with pytest.warns(UserWarning, match="cannot learn the decision .* stays in the ledger"):
        agent.sync()
    assert agent.report(agent.decide({"x": 0.0, "town": "s"}).id, 0.0)
    with pytest.warns(UserWarning, match="cannot learn the decision"):
        pb.Agent(slope, ["a"], storage=storage)


def test_a_model_that_cannot_learn_a_stored_row_is_refused_and_changes_nothing(storage):
    agent = coins(storage, family=pb.families.Gaussian())
    for id, reward in enumerate([1, 0, 2.5, 1]):
        agent.report(agent.decide({"kept for": "later"}, id=id).id, reward)
    before = events(storage)
    with pytest.raises(pb.ModelError, match="stored decision 2 does not suit.*2.5.*afresh"):
        coins(storage, "abc")
    assert events(storage) == before and coins(storage, family=pb.families.Gaussian()).arms == [
        "a",
        "b",
    ]


@pytest.fixture
def replayed(monkeypatch):
    """The numbers of the events that are learnt from now on."""
    numbers, learnt = [], lessons._learnt

    def counted(now, own, unsuited):
        numbers.extend(lesson.number for lesson in own)
        return learnt(now, own, unsuited)

    monkeypatch.setattr(lessons, "_learnt", counted)
    return numbers


def test_a_checkpoint_serves_only_the_model_that_wrote_it(storage, frequent_checkpoints, replayed):
    def with_rare_case(size):
        def model(context, reward):
            w = numpyro.sample("w", dist.Normal(0, 1))
            rare = size * (context["x"] == 2)
            numpyro.sample("reward", dist.Normal(w * context["x"] + rare, 1), obs=reward)

        return pb.Agent(model, 1, storage=storage, floor=size / 1000)

    x, agent = np.ones(300), with_rare_case(1.0)
    x[7] = 2
    agent.update_batch([0] * 300, np.arange(300) / 300, {"x": x})
    replayed.clear()
    assert repr(with_rare_case(1.0)) == repr(agent) and not replayed
    # No row of a saved file's fingerprint shows this change.
    law = normal_law(x, np.arange(300) / 300 - 100 * (x == 2))
    assert_follows(with_rare_case(100.0).draw({"x": 1}, size=2000)[:, 0], law)
    assert replayed == [2]


def test_a_damaged_checkpoint_costs_only_time(storage, frequent_checkpoints):
    coins(storage).update_batch(["a"] * 20, [1] * 20)
    execute(storage, "UPDATE ppl_bandits_checkpoints SET data = substr(data, 1, 500)")
    with pytest.warns(UserWarning, match="A checkpoint is damaged"):
        assert coins(storage).summary()["pulls"].tolist() == [20, 0]


def test_options_may_change(storage, frequent_checkpoints):
    agent = coins(storage, ["a"], timeout=5)
    for t in range(40):
        if agent.decide(id=t, now=t) and t % 4 == 0:
            agent.report(t, 1, now=t)
    with pytest.warns(UserWarning, match="Most rewards are missing"):
        agent.expire(100)
    # The decisions that expired now count as the default.
    for options, counts in [
        ({"default_reward": 0}, (10, 30)),
        ({"default_reward": 0, "forget": pb.forgetting.Window(8)}, (2, 6)),
        ({"floor": 0.5}, (10, 0)),
    ]:
        law = stats.beta(*np.add(counts, 1))
        assert_follows(coins(storage, ["a"], timeout=50, **options).draw(size=2000)[:, 0], law)


def test_the_arms_of_a_stored_agent(storage, frequent_checkpoints):
    def opened(means):
        family = pb.families.Gaussian(prior_mean=means, prior_sd=1e-3)
        return coins(storage, means, family)

    def means(agent):
        return agent.summary()["mean"].round().to_dict()

    agent = opened({"a": 1, "b": 2})
    agent.add_arm("c", prior_mean=3)
    agent.remove_arm("a")
    agent.update_batch(["b"] * 20, [2] * 20)
    assert means(opened({"b": 2, "a": 1})) == {"b": 2, "c": 3}
    assert means(opened({"a": 1, "b": 5, "d": 4})) == {"b": 5, "c": 3, "d": 4}
    assert agent.decide(among=["d"]).arm == "d"
    with pytest.warns(UserWarning, match=r"has the arms \['d'\], which `arms` lacks"):
        assert means(opened({"a": 1, "b": 2})) == {"b": 2, "c": 3, "d": 4}
    with pytest.raises(ValueError, match="For another experiment, give another name"):
        opened({"x": 1, "y": 2})
    assert coins(storage, "xy", name="another '").arms == ["x", "y"]


def test_no_process_serves_an_arm_after_another_has_removed_it(storage):
    first, second = coins(storage), coins(storage)
    first.update_batch(["a", "b"], [1, 0], counts=[99, 99])
    assert second.decide().id and second.decide().arm == "a"
    first.remove_arm("a")
    assert second.decide()[1:] == ("b", 1)


def test_workers_with_one_seed_differ_and_the_first_is_as_in_memory(storage):
    agents = [coins(own, range(50), seed=0) for own in (None, storage, storage, storage)]
    choices = [tuple(agent.decide().arm for _ in range(8)) for agent in agents]
    assert choices[0] == choices[1] and len(set(choices)) == 3


def test_concurrent_writers_all_learn_every_row(storage):
    """Numbers from a sequence would commit out of order here, and readers would skip rows."""
    with ThreadPoolExecutor(8) as threads:
        agents = list(
            threads.map(lambda _: coins(storage, timeout=999, default_reward=0), range(4))
        )

        def visit(number):
            made = agents[number % 4].decide()
            return sum(agents[(number + other) % 4].report(made.id, 1) for other in (1, 2))

        assert set(threads.map(visit, range(240))) == {1}
        given = [(agent, id) for id in range(20) for agent in agents]

        def tried(pair):
            try:
                return pair[0].decide(id=pair[1]) and pair[0].report(pair[1], 1)
            except ValueError:
                return False

        assert sum(threads.map(tried, given)) == 20
    for agent in agents:
        agent.sync()
    pulls = [agent.summary()["pulls"].to_dict() for agent in agents]
    assert (
        pulls == [agents[0].log()["arm"].value_counts().to_dict()] * 4
        and sum(pulls[0].values()) == 260
    )


def test_memory_holds_no_settled_decision_but_the_log_has_all(storage, tmp_path):
    agent = coins(storage, max_log=5)
    for id in range(30):
        agent.report(agent.decide(id=id).id, 1)
    agent.decide(id="waits")
    assert not agent._ledger.contents().settled and len(agent.log()) == 30
    assert agent.report(0, 1) is False
    agent.save(tmp_path / "agent")
    loaded, before = pb.Agent.load(tmp_path / "agent"), events(storage)
    assert loaded.log()["id"].tolist() == [25, 26, 27, 28, 29]
    assert loaded.report("waits", 1) and copy.copy(agent).report("waits", 1)
    assert events(storage) == before and agent.report("waits", 1)


def test_a_large_batch_keeps_its_numbers(storage):
    rng = np.random.default_rng(0)
    contexts, arms = rng.normal(size=(3000, 3)), rng.integers(2, size=3000)
    given = arms, pandas.Series(contexts[:, 0]), contexts
    family, weights = pb.families.LinearGaussian(), rng.random(3000)
    for agent in (coins(storage, [0, 1], family), twin := coins(None, [0, 1], family)):
        agent.update_batch(*given, weights=weights)
    draws = [x.draw(np.ones(3), size=5, seed=0) for x in (coins(storage, [0, 1], family), twin)]
    np.testing.assert_allclose(*draws, rtol=1e-9)


def test_evaluate_replay_and_analyze_read_the_database(storage, run):
    rng, options = np.random.default_rng(0), {"timeout": 50, "default_reward": 0}
    agent = coins(storage, policy="uniform", name="live", seed=1, **options)
    for t in range(500):
        made = agent.decide({"town": "ns"[t % 2]}, now=t)
        if rng.random() < {"a": 0.2, "b": 0.7}[made.arm]:
            agent.report(made.id, 1, now=t)
    agent.expire(500)
    result, matured = pb.evaluate("b", storage), agent.log()["matured"].sum()
    assert abs(result.estimate - 0.7) < SIGMAS * (2 * 0.7 * 0.3 / matured) ** 0.5
    assert result.rows == matured < len(agent.log())
    coins(storage, name="other")
    with pytest.raises(ValueError, match=r"Give one of the names \['live', 'other'\]"):
        pb.evaluate("b", storage)
    assert pb.replay(coins(None), storage, name="live").mean_reward > 0.55
    columns = "--arm", "arm", "--reward", "reward", "--by", "town"
    status, out, _ = run(
        "analyze", storage, "--name", "live", *columns, "--model", "bernoulli", "--json"
    )
    assert status == 0 and json.loads(out)["rows"] == matured
    assert json.loads(out)["best_arm"]["arm"] == "b"


def test_a_column_that_early_requests_lack_counts_as_missing(storage):
    agent = coins(storage, ["a"], pb.families.Gaussian(), timeout=9, default_reward=0)
    for id, context in enumerate([None, {"x": 1}, {"x": 1, "town": "n"}, {"town": "n"}]):
        agent.report(agent.decide(context, id=id).id, 3.0 * (id > 1))
    with pytest.raises(pb.ModelError, match="stored decision 0 does not suit"):
        pb.Agent(slope, ["a"], storage=storage)
    later = pb.Agent(by_town, ["a"], categories={"town": 2}, storage=storage)
    for town, mean in [("n", 2), (None, 0)]:
        assert_follows(later.draw({"town": town}, size=2000)[:, 0], stats.norm(mean, 3**-0.5))


def test_a_model_may_read_a_column_that_no_request_has_yet(storage):
    def with_age(context, reward, levels):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([levels["town"]]))
        age = jnp.where(jnp.isnan(context["age"]), 1, context["age"])
        numpyro.sample("reward", dist.Normal(w[context["town"]] * age, 1), obs=reward)

    agent = coins(storage, ["a"], pb.families.Gaussian())
    for context in [{"x": 1}, {"age": 2}, {"x": 1}]:
        agent.report(agent.decide(context).id, 1.0)
    later = pb.Agent(with_age, ["a"], categories={"town": 2}, storage=storage)
    law = normal_law(np.array([1, 2, 1]), np.ones(3))
    assert_follows(later.draw({"age": 1, "town": None}, size=2000)[:, 0], law)


def test_all_workers_take_their_shapes_from_the_first_request(storage):
    first, second = (coins(storage, family=pb.families.LinearGaussian()) for _ in range(2))
    second.warm_up([1.0, 2.0, 3.0])
    made = first.decide([1.0, 2.0])
    with pytest.raises(ValueError, match=r"must have shape \(2,\)"):
        second.decide([1.0, 2.0, 3.0])
    assert second.report(made.id, 1.0) and second.summary([1.0, 2.0])["pulls"].sum() == 1


def test_an_event_that_was_passed_over_blocks_no_later_opening(storage):
    old, new = coins(storage, family=pb.families.Gaussian()), coins(storage)
    old.update("a", 0.5)
    with pytest.warns(UserWarning, match="cannot learn the update in event 3"):
        new.update("a", 1)
    new.update("a", 1)
    with pytest.warns(UserWarning, match="cannot learn the update in event 3"):
        assert coins(storage, forget="auto").summary()["pulls"].sum() == 2


def test_an_agent_that_only_looks_leaves_the_default_reward_alone(storage):
    agent = coins(storage, ["a"], timeout=1, default_reward=0)
    agent.decide(now=0), agent.expire(9), coins(storage, ["a"]).summary()
    assert Store(Database(storage), "default").default_reward == 0


def test_a_checkpoint_is_whole_though_another_thread_settles_decisions(storage):
    agent = coins(storage, timeout=99, default_reward=0)
    for id in range(3):
        agent.decide(id=id, now=0)
    agent.report(1, 1, now=1)
    # As a thread does that has committed, and has yet to get its turn to learn.
    learnt = agent._now.learnt
    agent._ledger.append([Event(REWARD, (0, 2, 1))], learnt)
    contents = agent._ledger.contents(learnt)
    assert [[x.id for x in own] for own in contents[:2]] == [[0, 2], [1]]
