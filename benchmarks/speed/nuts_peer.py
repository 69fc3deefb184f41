"""Thompson sampling by NumPyro's own NUTS at its best: adapted, compiled, and never updated."""

import time

import jax
import numpy as np
from numpyro.infer import NUTS

from benchmarks import truth

WARMUP, ARMS = 300, 5


class Peer:
    """One transition for each arm. The arms share one data set, which only helps the cache."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        began, kernel = time.perf_counter(), NUTS(truth.logistic)
        self.data = jax.device_put((x, y))
        state = jax.jit(lambda key, data: kernel.init(key, WARMUP, None, data, {}))
        self.advance = jax.jit(
            lambda steps, state, data: jax.lax.fori_loop(
                0, steps, lambda _, state: kernel.sample(state, data, {}), state
            )
        )
        self.state = self.advance(WARMUP, state(jax.random.key(0), self.data), self.data)
        self.decide()
        self.starting = time.perf_counter() - began

    def decide(self) -> float:
        began = time.perf_counter()
        self.state = jax.block_until_ready(self.advance(ARMS, self.state, self.data))
        return time.perf_counter() - began
