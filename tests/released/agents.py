"""The agents whose files lie here. A release saved each, and it is never saved again.

After a release, run this there. It writes only the files that are missing.
"""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

FOLDER = Path(__file__).parent
_RNG = np.random.default_rng(0)
ARMS = np.resize(["a", "b", "a", "c"], 120)
CONTEXTS = _RNG.normal(size=(120, 2)).astype(np.float32)
REWARDS = (CONTEXTS @ [1, -0.5] + (ARMS == "b") + _RNG.normal(size=120)).astype(np.float32)
COUNTS = np.resize([1, 1, 3], 120)
# Enough distinct rows that the default sampler reads a batch of them, with a control variate.
MANY_CONTEXTS = _RNG.normal(size=(600, 2)).astype(np.float32)
MANY_REWARDS = (MANY_CONTEXTS @ [1, -0.5] + _RNG.normal(size=600)).astype(np.float32)
PRIOR_SDS = [1.0, 2.0, 0.5]
# Arm "a" jumps from 0 to 4 at row 80. The last rows are the first signs that "b" has dropped.
SHIFTING_ARMS = np.array(["a", "b"] * 60 + ["b"] * 2)
SHIFTING_REWARDS = np.append(
    _RNG.normal(size=120) + 4 * ((SHIFTING_ARMS[:120] == "a") & (np.arange(120) >= 80)), [-4, -4]
).astype(np.float32)


def regression(context, reward, prior_sd):
    w = numpyro.sample("w", dist.Normal(0, prior_sd).expand([2]).to_event(1))
    numpyro.sample("reward", dist.Normal(context @ w), obs=reward)


def siblings(arm, n_arms, reward):
    typical = numpyro.sample("typical", dist.Normal(0, 2))
    with numpyro.plate("arms", n_arms):
        mean = numpyro.sample("mean", dist.Normal(typical, 0.5))
    numpyro.sample("reward", dist.Normal(mean[arm]), obs=reward)


class Conjugate:
    """A plug-in for a unit Gaussian arm. It counts its draws, which no refit could restore."""

    def init(self, key, target):
        return {"sum": jnp.zeros(()), "draws": jnp.int32(0)}

    def observe(self, key, state, target, rows, new):
        added = new.sum(lambda data, counts: jnp.sum(counts * data["reward"]), 8)
        return state | {"sum": state["sum"] + added}

    def draw(self, key, state, target, rows):
        precision = 1 + rows.total
        z = state["sum"] / precision + jax.random.normal(key, (1,)) / jnp.sqrt(precision)
        return state | {"draws": state["draws"] + 1}, z, {"draws": state["draws"]}


def family():
    agent = pb.Agent(pb.families.Gaussian(), list("abc"), floor=0.05, seed=0)
    agent.update_batch(ARMS, REWARDS, counts=COUNTS)
    return agent


def per_arm():
    sampler = pb.samplers.SGLD(batch_size=16, max_gradients=512)
    params = {"prior_sd": PRIOR_SDS}
    agent = pb.Agent(regression, list("abc"), sampler=sampler, arm_params=params, seed=0)
    agent.update_batch(ARMS, REWARDS, {"x": CONTEXTS[:, 0], "y": CONTEXTS[:, 1]}, counts=COUNTS)
    return agent


def joint():
    agent = pb.Agent(siblings, list("abc"), seed=0)
    agent.update_batch(ARMS, REWARDS, counts=COUNTS)
    agent.remove_arm("b")
    return agent


def towns(context, reward, levels):
    mean = numpyro.sample("mean", dist.Normal(0, 1).expand([levels["town"]]))
    numpyro.sample("reward", dist.Normal(mean[context["town"]]), obs=reward)
    numpyro.deterministic("safe", mean[context["town"]] < 9)


def service():
    """Format 2: it forgets, and has levels, a requirement, and decisions of both kinds."""
    options = {"categories": {"town": 2}, "require": "safe", "timeout": 60, "default_reward": 0}
    agent = pb.Agent(towns, ["a"], forget=pb.forgetting.HalfLife(50), **options, seed=0)
    agent.update_batch(["a"] * 120, REWARDS, {"town": ARMS[np.arange(120) % 2]}, weights=COUNTS / 2)
    for id in ("settled", "waiting"):
        agent.decide({"town": "b"}, id=id, now=0)
    agent.report("settled", 3.0, now=1)
    return agent


def plug_in():
    model, policy = pb.families.Gaussian(), "round-robin"
    agent = pb.Agent(model, list("ab"), sampler=Conjugate(), policy=policy, seed=0)
    agent.add_arm("c")
    agent.update_batch(ARMS, REWARDS, counts=COUNTS)
    agent.rank(), agent.rank(), agent.select()
    return agent


def _taught(agent, arms=ARMS, singly=6):
    """Most rows in a batch, and the last ones singly, which leaves a pool's weights uneven."""
    agent.update_batch(arms[:-singly], REWARDS[:-singly], counts=COUNTS[:-singly])
    for row in range(-singly, 0):
        agent.select()
        agent.update_batch([arms[row]], [REWARDS[row]], counts=[COUNTS[row]])
    return agent


def unstarted():
    """It has not met a context, so it knows no shapes."""
    return pb.Agent(regression, list("abc"), arm_params={"prior_sd": PRIOR_SDS}, seed=0)


def pools():
    """Arm "a" has many rows, "b" has a few, and "c" has none."""
    agent = unstarted()
    agent.update_batch(["a"] * 590, MANY_REWARDS[:590], MANY_CONTEXTS[:590])
    for arm, rewards, contexts in [
        ("a", MANY_REWARDS[590:], MANY_CONTEXTS[590:]),
        ("b", REWARDS[:9], CONTEXTS[:9]),
    ]:
        for reward, context in zip(rewards, contexts, strict=True):
            agent.select(context)
            agent.update(arm, reward, context)
    return agent


def changed_arms():
    """A joint model that gained "c" before its rows and "d" after them, and then lost "b"."""
    agent = pb.Agent(siblings, list("ab"), seed=0)
    agent.select()
    agent.add_arm("c")
    _taught(agent).add_arm("d")
    agent.remove_arm("b")
    return agent


def _gaussian(**options):
    return pb.Agent(pb.families.Gaussian(), list("abc"), **options, seed=0)


def ula():
    return _taught(_gaussian(sampler="ula"))


def exact():
    return _taught(_gaussian(sampler="exact"))


def nuts():
    return _taught(_gaussian(sampler="nuts"))


def laplace():
    return _taught(_gaussian(sampler="laplace"))


def _one_by_one(agent, arms, rewards):
    with warnings.catch_warnings(action="ignore", category=pb.forgetting.ChangeWarning):
        for arm, reward in zip(arms, rewards, strict=True):
            agent.select()
            agent.update(arm, reward)
    return agent


def window():
    return _one_by_one(_gaussian(forget=pb.forgetting.Window(50)), ARMS, REWARDS)


def watching():
    """It has found one change, and has evidence for another that is not yet enough."""
    return _one_by_one(_gaussian(forget="auto"), SHIFTING_ARMS, SHIFTING_REWARDS)


def watching_jointly():
    agent = pb.Agent(siblings, list("abc"), forget="auto", seed=0)
    return _one_by_one(agent, SHIFTING_ARMS, SHIFTING_REWARDS)


def waiting():
    """Its default has no timeout, its columns have numbers, and it has learnt out of turn."""
    agent = pb.Agent(pb.families.LinearGaussian(), ["a"], sampler="exact", default_reward=0, seed=0)
    for id in range(6):
        agent.decide({3: 1.0, 5: id / 2}, id=id, now=id)
    for id in (0, 2, 4):
        agent.report(id, 2.0, now=9)
    return agent


FORMATS = {
    1: [family, per_arm, joint, plug_in],
    2: [
        *(service, unstarted, pools, changed_arms, ula, exact, nuts, laplace, plug_in),
        *(window, watching, watching_jointly, waiting),
    ],
}

if __name__ == "__main__":
    for version, makers in FORMATS.items():
        for make in makers:
            if not (path := FOLDER / f"format_{version}_{make.__name__}.zip").exists():
                make().save(path)
