"""Agents that share a database, and one in memory, against a reference in plain dicts."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import ppl_bandits as pb

TIMEOUT = 10
WHO, IDS = st.integers(0, 1), st.sampled_from([0, 1, 2, "1", "'; DROP TABLE x; --", "\0\ud800"])
LABELS, REWARDS = st.sampled_from(["a", "b", 7, "%s:x"]), st.sampled_from([0, 1.5, -2.0])
NAMES = map(str, itertools.count())


class Machine(RuleBasedStateMachine):
    def __init__(self, storage, default, folder):
        super().__init__()
        self.default, self.now, self.folder = default, 0, folder
        self.options = {"storage": storage, "name": next(NAMES), "default_reward": default}
        self.agents = [self.opened(), self.opened()] if storage else [self.opened()] * 2
        self.arms, self.decisions, self.rows = {"a": True, "b": True}, {}, []

    def opened(self):
        family = pb.families.Gaussian()
        return pb.Agent(
            family, ["a", "b"], sampler="exact", timeout=TIMEOUT, seed=0, **self.options
        )

    @rule(who=WHO)
    def restart(self, who):
        if self.options["storage"]:
            self.agents[who] = self.opened()
        elif who:
            self.agents = [copy.copy(self.agents[0])] * 2
        else:
            self.agents[0].save(self.folder / "agent")
            self.agents = [pb.Agent.load(self.folder / "agent")] * 2

    @rule(who=WHO, id=IDS, wait=st.integers(0, 6))
    def decide(self, who, id, wait):
        self.now += wait
        if id in self.decisions:
            with pytest.raises(ValueError, match="already a decision"):
                self.agents[who].decide(id=id, now=self.now)
        else:
            arm = self.agents[who].decide(id=id, now=self.now).arm
            assert self.arms[arm]
            self.decisions[id] = {"arm": arm, "time": self.now, "status": "waiting", "scale": 1}

    @rule(who=WHO, id=IDS, reward=REWARDS)
    def report(self, who, id, reward):
        if (own := self.decisions.get(id)) is None:
            with pytest.raises(ValueError, match="No decision has the id"):
                self.agents[who].report(id, reward, now=self.now)
            return
        counts = own["status"] == "waiting" and self.now - own["time"] <= TIMEOUT
        assert self.agents[who].report(id, reward, now=self.now) == counts
        if own["status"] == "waiting":
            self.settle(own, *(("reported", reward) if counts else ("expired", self.default)))

    def settle(self, decision, status, reward):
        decision.update(status=status, reward=reward)
        # With no default, a decision becomes a row only now.
        decision["scale"] = 1 if self.default is None else decision["scale"]

    @rule(who=WHO, wait=st.integers(0, 12))
    def expire(self, who, wait):
        self.now += wait
        waiting = [x for x in self.decisions.values() if x["status"] == "waiting"]
        late = [x for x in waiting if self.now - x["time"] > TIMEOUT]
        assert self.agents[who].expire(self.now) == len(late)
        for decision in late:
            self.settle(decision, "expired", self.default)

    @rule(who=WHO, label=LABELS, reward=REWARDS, count=st.integers(1, 2))
    def update(self, who, label, reward, count):
        def call():
            if count == 1:
                return self.agents[who].update(label, reward)
            self.agents[who].update_batch([label], [reward], counts=[count])

        if label in self.arms:
            call()
            self.rows.append({"arm": label, "reward": reward, "scale": count})
        else:
            with pytest.raises(ValueError, match="is not an arm"):
                call()

    @rule(who=WHO)
    def decay(self, who):
        self.agents[who].decay(0.5)
        for row in (*self.rows, *self.decisions.values()):
            row["scale"] /= 2

    @rule(who=WHO, label=LABELS)
    def toggle_arm(self, who, label):
        if not self.arms.get(label):
            self.agents[who].add_arm(label)
            self.arms[label] = True
        elif sum(self.arms.values()) > 1:
            self.agents[who].remove_arm(label)
            self.arms[label] = False
        else:
            with pytest.raises(ValueError, match="the last arm"):
                self.agents[who].remove_arm(label)

    @invariant()
    def a_reader_agrees(self):
        """The second agent is left to catch up by its own calls."""
        agent = self.agents[0]
        waiting, log = agent.waiting(), agent.log()
        ids = list(self.decisions)
        is_waiting = [x["status"] == "waiting" for x in self.decisions.values()]
        assert waiting["id"].tolist() == list(itertools.compress(ids, is_waiting))
        assert log["id"].tolist() == [x for x in ids if x not in waiting["id"].tolist()]
        first = len(ids) if self.default is None else [*is_waiting, True].index(True)
        assert log["matured"].tolist() == [x in ids[:first] for x in log["id"]]
        assert agent.arms == [label for label, is_present in self.arms.items() if is_present]

        matured = [self.decisions[id] for id in ids[:first]]
        rows = [x for x in (*self.rows, *matured) if x.get("reward") is not None]
        history = (agent._now.matured or agent._now.bandit).history
        for label, mass, total in zip(
            self.arms, history.observed, history.reward_sums, strict=True
        ):
            own = [x for x in rows if x["arm"] == label]
            expected = sum(x["scale"] for x in own), sum(x["scale"] * x["reward"] for x in own)
            np.testing.assert_allclose((mass, total), expected, atol=1e-4)


def run(*arguments):
    options = settings(max_examples=12, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(*arguments), settings=options)


@pytest.mark.parametrize("default", [None, 0])
def test_stored_agents_follow_the_reference(storage, default, tmp_path, frequent_checkpoints):
    run(storage, default, tmp_path)


@pytest.mark.parametrize("default", [None, 0])
def test_an_agent_in_memory_follows_the_reference(default, tmp_path):
    run(None, default, tmp_path)
