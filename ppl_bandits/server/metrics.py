"""Prometheus metrics. Each worker writes its own into a folder, and any of them adds those up."""

import os
import time
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from prometheus_client import Counter, Gauge, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily, Metric

from ppl_bandits.data.arms import Label

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_CAUGHT_UP = "ppl_bandits_caught_up_timestamp_seconds"


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"ppl_bandits_{name}", meaning, labels, registry=None)


class Metrics:
    """One worker's. PROMETHEUS_MULTIPROC_DIR must have named `folder` before any import."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._presence = _announced(folder)
        self._decisions = _counter("decisions", "Times that an arm was served.", "arm")
        self._rewards = _counter("rewards", "Rewards that counted.", "arm")
        self.ignored = {
            "late": _counter("late_rewards", "Rewards that came after the timeout."),
            "repeated": _counter("repeated_rewards", "Rewards for decisions that had one."),
            "unknown": _counter("unknown_rewards", "Rewards with an id that no decision has."),
        }
        self.sampler_warnings = _counter("sampler_warnings", "Warnings that draws may be off.")
        self.other_warnings = _counter("other_warnings", "All other warnings.")
        self.caught_up = Gauge(
            _CAUGHT_UP, "See the lag.", registry=None, multiprocess_mode="livemin"
        )
        seconds = Histogram(
            "ppl_bandits_request_seconds",
            "The time that requests took.",
            ["route", "status"],
            registry=None,
            buckets=_SECONDS,
        )
        self._seconds = cache(seconds.labels)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._seconds(route, status).observe(seconds)

    def note_decisions(self, arms: Iterable[Label]) -> None:
        for arm, count in Tally(arms).items():
            self._decisions.labels(arm).inc(count)

    def note_rewards(self, arms: Iterable[Label]) -> None:
        for arm, count in Tally(arms).items():
            self._rewards.labels(arm).inc(count)

    def text(self, waiting: int) -> bytes:
        """Those of all workers, with the number of decisions that wait."""
        return generate_latest(_Collected(self._folder, waiting))  # type: ignore[arg-type]


class _Collected:
    def __init__(self, folder: Path, waiting: int) -> None:
        self._folder, self._waiting = folder, waiting

    def collect(self) -> Iterator[Metric]:
        for metric in multiprocess.MultiProcessCollector(None, str(self._folder)).collect():
            if metric.name != _CAUGHT_UP:
                yield metric
                continue
            # As an age, so that it rises while a worker is stuck.
            yield GaugeMetricFamily(
                "ppl_bandits_learning_lag_seconds",
                "Every worker has learnt all that was stored so long ago.",
                max(time.time() - metric.samples[0].value, 0),
            )
        yield GaugeMetricFamily(
            "ppl_bandits_waiting_decisions", "Decisions that wait for a reward.", self._waiting
        )


def _announced(folder: Path) -> BaseFileLock:
    """A lock that this worker holds while it lives. The gauges of those that have died go."""
    for path in folder.glob("*.worker"):
        with suppress(Timeout, FileNotFoundError), FileLock(path, blocking=False):
            multiprocess.mark_process_dead(int(path.stem), str(folder))
    own = FileLock(folder / f"{os.getpid()}.worker", thread_local=False)
    own.acquire()
    return own
