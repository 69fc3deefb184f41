"""Conversions that come late, and that are the only thing reported."""

import heapq
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import ppl_bandits as pb
from ppl_bandits.agent import access

type Delay = Callable[[np.random.Generator, int], float]


def geometric(means: Sequence[float]) -> Delay:
    return lambda rng, arm: rng.geometric(1 / means[arm])


def in_time(rates: Sequence[float], means: Sequence[float], timeout: float) -> np.ndarray:
    """The rates of conversion within the timeout, under geometric delays."""
    return np.array(rates) * (1 - (1 - 1 / np.array(means, float)) ** timeout)


def served(
    agent: pb.Agent, rates: Sequence[float], delay: Delay, seed: int, expire_every: int = 10
) -> Iterator[int]:
    """The arm of each second, once that has passed. No propensities are worked out."""
    rng, coming = np.random.default_rng(seed), list[tuple[float, int]]()
    for now in range(10**9):
        arm = access.decided(agent, {}, None, now, now).arm
        if rng.random() < rates[arm]:
            heapq.heappush(coming, (now + delay(rng, arm), now))
        while coming and coming[0][0] <= now + 1:
            time, id = heapq.heappop(coming)
            agent.report(id, 1, now=time)
        if (now + 1) % expire_every == 0:
            agent.expire(now + 1)
        yield arm
