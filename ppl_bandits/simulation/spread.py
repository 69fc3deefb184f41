"""Plays chunks of runs on every local device, or on an executor's workers.

The chunks are cut before it is known where they will run, so the place changes no result.
"""

import math
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import batched
from typing import Any, Protocol

import cloudpickle
import jax

from ppl_bandits._utils._precision import MAY_WIDEN
from ppl_bandits.errors import InputTypeError

type Tick = Callable[[float], None]

# Each task carries the whole job, which may hold a data set.
_MAX_TASKS = 256
# JAX's options that change results or what is refused. Other threads and processes lack them.
_OPTIONS = (
    *("enable_x64", "default_prng_impl", "threefry_partitionable", "default_matmul_precision"),
    *("numpy_rank_promotion", "numpy_dtype_promotion", "debug_nans", "debug_infs"),
)


def _current_options() -> dict[str, Any]:
    found = {name: getattr(jax.config, f"jax_{name}") for name in _OPTIONS}
    return found | {"may_widen": MAY_WIDEN.get()}


@contextmanager
def _applying(options: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in _OPTIONS:
            stack.enter_context(getattr(jax, name)(options[name]))
        stack.callback(MAY_WIDEN.reset, MAY_WIDEN.set(options["may_widen"]))
        yield


class Job[R](Protocol):
    def __call__(self, chunk: range, device: Any, tick: Tick) -> R:
        """Play the runs `chunk` on `device`, and tell `tick` of progress, in runs."""


def chunks_of(runs: int, most: int) -> list[range]:
    """As few chunks as have at most `most` runs. Only the last may be shorter than the rest."""
    size = math.ceil(runs / math.ceil(runs / most))
    return [range(start, min(start + size, runs)) for start in range(0, runs, size)]


def check_executor(executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        hint = " For Dask, pass client.get_executor()." * hasattr(executor, "get_executor")
        raise InputTypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}.{hint}"
        )


def spread[R](job: Job[R], chunks: list[range], executor: Executor | None, tick: Tick) -> list[R]:
    """Each chunk's result, in order."""
    check_executor(executor)
    if executor is not None:
        return _on_workers(job, chunks, executor, tick)
    chosen = jax.config.jax_default_device
    devices = jax.local_devices()[: len(chunks)] if chosen is None else []
    if len(devices) <= 1:
        return [job(chunk, None, tick) for chunk in chunks]
    return _on_devices(job, chunks, devices, tick)


def _gathered(futures: list[Future], on_done: Callable[[Future], None]) -> list[Any]:
    try:
        for future in as_completed(futures):
            future.result()
            on_done(future)
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]


def _on_devices[R](job: Job[R], chunks: list[range], devices: list[Any], tick: Tick) -> list[R]:
    own, stop, options = threading.local(), threading.Event(), _current_options()

    def tick_unless_stopped(runs: float) -> None:
        if stop.is_set():
            raise InterruptedError
        tick(runs)

    def play(chunk: range) -> R:
        with jax.default_device(own.device), _applying(options):
            return job(chunk, own.device, tick_unless_stopped)

    free = list(devices)
    with ThreadPoolExecutor(
        len(free), initializer=lambda: setattr(own, "device", free.pop())
    ) as pool:
        try:
            return _gathered([pool.submit(play, chunk) for chunk in chunks], lambda _: None)
        finally:
            stop.set()


def _on_workers[R](job: Job[R], chunks: list[range], executor: Executor, tick: Tick) -> list[R]:
    try:
        payload = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError) as error:
        raise InputTypeError(
            f"The model, sampler, policy and environment must be sent to the workers: {error}."
        ) from error
    tasks = batched(chunks, math.ceil(len(chunks) / _MAX_TASKS))
    futures = {executor.submit(_play, payload, _current_options(), x): x for x in tasks}
    results = _gathered(list(futures), lambda future: tick(sum(map(len, futures[future]))))
    return [result for task in results for result in pickle.loads(task)]


# A model that is unpickled twice is two functions, and would be compiled twice.
_job_of = lru_cache(4)(pickle.loads)


def _play(payload: bytes, options: dict[str, Any], chunks: tuple[range, ...]) -> bytes:
    with _applying(options):
        job = _job_of(payload)
        return cloudpickle.dumps([job(chunk, None, lambda _: None) for chunk in chunks])
