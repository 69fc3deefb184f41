"""What a catalogue with steady churn costs, early and late."""

import pickle
import time
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb
from benchmarks.speed import page

_AN_HOUR, _ROWS_AN_ARM, _FEATURES = 20, 4, 4
# Each half is long enough for the places of forgotten arms to be freed at least once.
_HOURS_A_HALF = 36


def stories(arm: Any, n_arms: int, features: Any, reward: Any) -> None:
    base = numpyro.sample("base", dist.Normal(-2, 1))
    weights = numpyro.sample("weights", dist.Normal().expand([_FEATURES]).to_event(1))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    own = numpyro.sample("own", dist.Normal().expand([n_arms]).to_event(1))
    logits = base + features[arm] @ weights + spread * own[arm]
    numpyro.sample("reward", dist.Bernoulli(logits=logits), obs=reward)


class _Catalogue:
    """The oldest arm leaves whenever one arrives, and every arm gets the same number of rows."""

    def __init__(self, sampler: str, is_joint: bool, size: int) -> None:
        self._rng, self._is_joint, self._size = np.random.default_rng(0), is_joint, size
        model = stories if is_joint else pb.families.Bernoulli()
        self.agent = pb.Agent(model, size, arm_params=self._params(size), sampler=sampler, seed=0)
        self._oldest = 0
        self._teach(range(size))

    def _params(self, *shape: int) -> dict[str, np.ndarray]:
        features = self._rng.normal(0, 0.5, (*shape, _FEATURES))
        return {"features": features} if self._is_joint else {}

    def _teach(self, arms: range) -> None:
        rows = np.repeat(arms, _ROWS_AN_ARM)
        self.agent.update_batch(rows, self._rng.random(len(rows)) < 0.1)

    def hour(self) -> list[tuple[float, float, float]]:
        """The seconds of each arrival, of a departure, and of a slate after them."""
        found, leaving = [], range(self._oldest, self._oldest + _AN_HOUR)
        for arm in leaving:
            params, clocks = self._params(), [time.perf_counter()]
            self.agent.add_arm(arm + self._size, **params)
            clocks.append(time.perf_counter())
            self.agent.remove_arm(arm, forget=True)
            clocks.append(time.perf_counter())
            self.agent.rank(k=5)
            found.append(tuple(np.diff([*clocks, time.perf_counter()])))
        self._teach(range(leaving.start + self._size, leaving.stop + self._size))
        self._oldest = leaving.stop
        return found


def churn(size: int = 5000, hours: int = _HOURS_A_HALF) -> None:
    compilations, found = [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    for name, sampler, is_joint in [
        ("Independent, `exact`", "exact", False),
        ("Independent, `sgld`", "sgld", False),
        ("Joint, `sgld`", "sgld", True),
    ]:
        catalogue = _Catalogue(sampler, is_joint, size)
        # The first change gives a joint model its spare arms, and its next move compiles for those.
        for _ in range(hours // 2):
            catalogue.hour()
        compilations.clear()
        halves = []
        for _ in range(2):
            milliseconds = 1e3 * np.mean([catalogue.hour() for _ in range(hours)], axis=(0, 1))
            halves.append([*milliseconds, len(pickle.dumps(catalogue.agent)) / 1e6])
        cells = [f"{early:.1f}; {late:.1f}" for early, late in zip(*halves, strict=True)]
        found.append([name, *cells, sum(compilations)])
    header = ["Model", "`add_arm`, ms", "Forgetting, ms", "`rank`, ms", "State, MB", "Compilations"]
    page.publish("churn", header, found)
