"""`maximize` and `minimize`: a tuner driven to the end of its budget."""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
    wait,
)
from dataclasses import replace
from os import PathLike
from typing import Any, TypedDict, Unpack
from uuid import uuid4

from ppl_bandits._utils import _options
from ppl_bandits._utils._progress import progress_bar
from ppl_bandits.errors import InputTypeError
from ppl_bandits.simulation.spread import check_executor
from ppl_bandits.tuning.result import Result
from ppl_bandits.tuning.tuner import Trial, Tuner

type Objective = Callable[[dict[str, Any]], float]


class Options(TypedDict, total=False):
    method: Any
    seed: int | None
    path: str | PathLike[str] | None
    workers: int
    executor: Executor | None
    progress: bool | None


def maximize(
    objective: Objective, space: Mapping[str, Any], *, budget: int, **options: Unpack[Options]
) -> Result:
    """Find a configuration with a high mean score, in at most `budget` calls of `objective`.

    An evaluation that raises or returns NaN is recorded as failed. An interrupt, or an executor
    that breaks, ends the search and returns what it has found.

    Parameters
    ----------
    objective
        From a dict of hyper-parameters to one number. It should use fresh randomness each time.
    space, method, seed, path
        As for `Tuner`. The method is "d-ttts" by default.
    budget
        The most calls of `objective`.
    workers
        The number of evaluations in flight, in threads unless there is an `executor`.
    executor
        A `concurrent.futures` executor to run them on. Set `workers` to the number that it has.
    progress
        Whether to show a progress bar. By default there is one in a terminal or a notebook.
    **options
        The arguments `method`, `seed`, `path`, `workers`, `executor` and `progress`.

    Returns
    -------
    Result
        The `best_config`, its `best_score`, and tables of every evaluation and configuration.
    """
    return _optimize(objective, space, budget, "maximize", **options)


def minimize(
    objective: Objective, space: Mapping[str, Any], *, budget: int, **options: Unpack[Options]
) -> Result:
    """Find a configuration with a low mean score, as `maximize` does a high one.

    Parameters
    ----------
    objective, space, budget, **options
        As for `maximize`.

    Returns
    -------
    Result
        The `best_config`, its `best_score`, and tables of every evaluation and configuration.

    Examples
    --------
    >>> noise = np.random.default_rng(0).normal
    >>> def loss(config):
    ...     return (config["x"] - 3) ** 2 + noise(0, 0.1)
    >>> found = pb.tuning.minimize(loss, {"x": dist.Uniform(0, 10)}, budget=80, seed=0)
    >>> round(found.best_config["x"])
    3
    """
    return _optimize(objective, space, budget, "minimize", **options)


class _InPlace(Executor):
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _evaluate(objective: Objective, config: dict[str, Any], unique: object) -> float:
    """Without an argument of its own, Dask would give a repeat the last evaluation's score."""
    return objective(config)


def _submitted(pool: Executor, objective: Objective, trial: Trial) -> Future:
    try:
        return pool.submit(_evaluate, objective, trial.config, uuid4())
    except (RuntimeError, OSError) as error:
        # As when it has been shut down, or has lost its scheduler.
        raise BrokenExecutor(error) from error


def _optimize(
    objective: Objective,
    space: Mapping[str, Any],
    budget: int,
    direction: Any,
    *,
    workers: int = 1,
    executor: Executor | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Result:
    if not callable(objective):
        raise InputTypeError(f"objective must be a function of a dict, not {objective!r}.")
    check_executor(executor)
    workers = _options.whole_number("workers", workers)
    tuner = Tuner(space, budget=budget, direction=direction, **settings)
    pool = executor or (ThreadPoolExecutor(workers) if workers > 1 else _InPlace())
    running: dict[Future, Trial] = {}
    errors: list[BaseException] = []
    stop: BaseException | None = None

    def collect(future: Future) -> None:
        error = future.exception()
        # Neither is the configuration's fault, so its trial stays open for a resumed search.
        if error is not None and (
            isinstance(error, BrokenExecutor) or not isinstance(error, Exception)
        ):
            raise error
        trial = running.pop(future)
        try:
            tuner.tell(trial, future.result() if error is None else error)
        except (TypeError, ValueError) as unusable:
            # Most likely a slip in the objective, but not worth the results of a long search.
            if not len(tuner._trial_log.contenders):
                raise
            tuner.tell(trial, error := unusable)
        if error is not None and not errors:
            errors.append(error)

    try:
        with progress_bar("Tuning", budget, progress) as tick:
            tick(tuner._done)
            while True:
                while len(running) < workers and (trial := tuner.ask()):
                    running[_submitted(pool, objective, trial)] = trial
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    collect(future)
                    tick(1)
    except (KeyboardInterrupt, BrokenExecutor, CancelledError) as error:
        for future in [x for x in running if x.done() and not x.cancelled() and not x.exception()]:
            collect(future)
        if not len(tuner._trial_log.contenders):
            raise
        stop = error
    finally:
        for future in running:
            future.cancel()
        if executor is None:
            pool.shutdown(wait=False)
    return _conclude(tuner, errors, stop)


def _conclude(tuner: Tuner, errors: list[Any], stop: BaseException | None) -> Result:
    try:
        result = tuner.result()
    except RuntimeError as error:
        raise error from next(iter(errors), None)
    if len(failures := result.history["error"].dropna()):
        counted = f"{len(failures)} of {len(result.history)} evaluations failed"
        warnings.warn(f"{counted}, the first with {failures.iloc[0]}", stacklevel=4)
    if stop is not None:
        cause = "" if isinstance(stop, KeyboardInterrupt) else f" The executor broke: {stop!r}"
        warnings.warn(f"Interrupted after {tuner._done} evaluations.{cause}", stacklevel=4)
    return replace(result, interrupted=stop is not None)
