import time

import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.agent.together import Report, Request
from ppl_bandits.errors import ConflictError, InputError, UnknownError
from ppl_bandits.service import arms, calls, starting
from tests.storage import databases


def opened(storage, labels="abc", **options):
    return pb.Agent(pb.families.Bernoulli(), [*labels], sampler="exact", storage=storage, **options)


@pytest.fixture(params=databases.KINDS)
def storage(request, tmp_path):
    with databases.empty(request.param, tmp_path) as found:
        yield found


def test_a_batch_answers_each_request_for_itself_on_any_worker(storage):
    agent, other = opened(storage), opened(storage)
    requests = [Request(id=1), Request(among=["z"]), Request(id=1), Request(id=1, k=2), Request()]
    first, bad, again, changed, last = calls.decide(agent, requests)
    assert (first.is_new, again.is_new, last.is_new) == (True, False, True)
    assert again.decision == first.decision
    assert type(bad) is InputError and type(changed) is ConflictError

    reports = [Report(1, 7), Report(1, 1), Report(1, 0), Report("1", 1)]
    bad, learnt, repeated, unknown = calls.report(other, reports)
    assert (learnt, repeated) == (("learnt", first.decision.arm), ("repeated", first.decision.arm))
    assert isinstance(bad, InputError) and type(unknown) is UnknownError
    # One that has been settled is no longer in any worker's memory.
    assert calls.decide(opened(storage), [Request(id=1)]) == [again]
    assert agent.log()["reward"].tolist() == [1] and len(agent.waiting()) == 1


def test_a_late_reward_is_told_from_a_repeat(storage):
    agent = opened(storage, timeout=600, default_reward=0)
    agent.decide(id="swept", now=time.time() - 700)
    agent.expire()
    slate = agent.decide(id="slate", now=time.time() - 700, k=2)
    reports = [Report("swept", 1), *[Report("slate", 1, slate.arms[1])] * 2]
    assert [x.outcome for x in calls.report(agent, reports)] == ["late"] * 3
    assert agent.log()["reward"].tolist() == [0, 0]


NAMES = st.sampled_from(["", "a", "é"])
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


def test_a_retry_is_known_by_its_whole_body(tmp_path):
    agent, ids = opened(tmp_path / "agent.db"), iter(range(10**6))

    @given(st.dictionaries(NAMES, VALUES, max_size=3), st.none() | st.integers(1, 5))
    def check(context, k):
        request = Request(context, k=k, id=next(ids))
        reordered = request._replace(context=dict(reversed(context.items())))
        others = [request._replace(context=context | {"more": 1}), request._replace(among=["a"])]
        others.append(request._replace(k=2 if k in (None, 1) else 1))
        first, again, *refused = calls.decide(agent, [request, reordered, *others])
        assert (again.decision.arms, again.is_new) == (first.decision.arms, False)
        assert [type(x) for x in refused] == [ConflictError] * 3

    check()


def test_a_short_slate_is_retried_by_the_arms_of_its_time(tmp_path):
    agent = opened(tmp_path / "agent.db")
    whole, _ = calls.decide(agent, [Request(k=9, id=1), Request(k=2, id=2)])
    agent.add_arm("d")
    again, longer = calls.decide(agent, [Request(k=9, id=1), Request(k=3, id=2)])
    assert again.decision.arms == whole.decision.arms and type(longer) is ConflictError


def test_a_request_with_the_candidates_features_is_retried(tmp_path):
    def model(arm_context, reward):
        weight = numpyro.sample("weight", dist.Normal())
        numpyro.sample("reward", dist.Normal(weight * arm_context), obs=reward)

    agent = pb.Agent(model, ["a", "b"], storage=tmp_path / "agent.db")
    requests = [Request(arm_context=x, id=1) for x in ([1, 2], [1, 2], [2, 1], [1])]
    first, again, *refused = calls.decide(agent, requests)
    assert again == (first.decision, False) and {type(x) for x in refused} == {ConflictError}


def test_digits_in_a_url_are_a_number_only_among_numbers(tmp_path):
    numbered, named = opened(tmp_path / "1.db", [0, 1]), opened(tmp_path / "2.db")
    assert [arms.put(numbered, x, {})[0] for x in ("2", "007")] == [2, "007"]
    assert arms.delete(numbered, "0") == (0, True) and arms.put(named, "2", {}) == ("2", True)
    arms.delete(numbered, "1"), arms.delete(numbered, "2")
    with pytest.raises(ConflictError, match="last arm"):
        arms.delete(numbered, "007")


def test_a_reward_for_a_forgotten_arm_is_not_learnt_by_its_namesake(tmp_path):
    agent = opened(tmp_path / "agent.db")
    calls.decide(agent, [Request(among=["a"], id=1)])
    assert arms.delete(agent, "a", forget=True) == arms.put(agent, "a", {"alpha": 5}) == ("a", True)
    assert calls.report(agent, [Report(1, 1)]) == [("late", "a")]
    assert starting.listed_arms(tmp_path / "agent.db", "default") == ["a", "b", "c"]
