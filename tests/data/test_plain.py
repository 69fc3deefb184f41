"""The short cut for plain data agrees with the general reader."""

import numpy as np
import pandas

import ppl_bandits as pb
from ppl_bandits.data import plain


def test_plain_input_is_read_as_any_other(monkeypatch):
    def play():
        agent, served = pb.Agent(pb.families.LinearGaussian(), 3, sampler="exact", seed=0), []
        agent.update(0, 1.0, {"a": 1.0, "b": 2.0})
        forms = [
            lambda a, b: {"b": b, "a": a},
            lambda a, b: [a, b],
            lambda a, b: np.array([a, b], np.float16),
            lambda a, b: pandas.Series({"b": b, "a": a}),
            lambda a, b: [a > 0, int(b)],
        ]
        for i, (a, b, reward) in enumerate(np.random.default_rng(0).normal(size=(60, 3)).tolist()):
            served.append(agent.select(context := forms[i % 5](a, b)))
            agent.update(served[-1], reward, context)
        return served, agent.draw([1, 1], seed=0).tolist()

    quick = play()
    monkeypatch.setattr(plain, "read", lambda *args, **kwargs: None)
    assert play() == quick
