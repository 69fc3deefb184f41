"""The ask-and-tell face of every tuning method."""

import math
import secrets
import threading
from collections.abc import Mapping
from dataclasses import fields
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.families.base import Family
from ppl_bandits.tuning import guide, journal, result
from ppl_bandits.tuning.gpo import GPO
from ppl_bandits.tuning.halving import ISHA, Hyperband
from ppl_bandits.tuning.search import Method, Next, Proposal, RandomSearch, generator
from ppl_bandits.tuning.space import space_of
from ppl_bandits.tuning.top_two import DTTTS, HTTTS
from ppl_bandits.tuning.trial_log import TrialLog

MAX_BUDGET = 100_000
SIGNS = {"maximize": 1, "minimize": -1}
_BY_NAME = {
    "d-ttts": DTTTS,
    "h-ttts": HTTTS,
    "hyperband": Hyperband,
    "isha": ISHA,
    "random": RandomSearch,
    "gpo": GPO,
}
# So many repeats in a row mean that a finite space has been used up, or nearly.
_TRIES_FOR_NEW = 200


class Trial(NamedTuple):
    """One evaluation that `Tuner.ask` has handed out.

    Attributes
    ----------
    number
        Its place in the search, counted from 0.
    config
        The hyper-parameters to evaluate, by name.
    """

    number: int
    config: dict[str, Any]


def resolve(method: Any) -> Method:
    method = _BY_NAME.get(method.lower(), method) if isinstance(method, str) else method
    method = method() if method in _BY_NAME.values() else method
    if not isinstance(method, Method):
        raise InputError(
            f"method must be one of {', '.join(_BY_NAME)}, or their objects, not {method!r}."
        )
    return method


def _describe(method: Method) -> dict[str, Any]:
    def plain(option: Any) -> Any:
        if callable(option):
            return repr(option) if isinstance(option, Family) else "a NumPyro model"
        return option.item() if isinstance(option, np.generic) else option

    options = {field.name: plain(getattr(method, field.name)) for field in fields(method)}
    return {"name": type(method).__name__} | options


class Tuner:
    """Hands out configurations, and learns from their scores. Threads may share one.

    Parameters
    ----------
    space
        A dict of NumPyro distributions, and of lists or ranges of choices. Or a list of such dicts,
        of which each configuration comes from one.
    budget
        The most evaluations that are handed out.
    method
        "d-ttts", "h-ttts", "hyperband", "isha", "random" or "gpo", or one of their objects.
    direction
        "maximize" or "minimize".
    seed
        Makes the tuner's own choices repeatable.
    path
        A file that keeps every result as it comes. If it exists, the search resumes from it.

    Examples
    --------
    >>> tuner = pb.tuning.Tuner({"depth": [2, 4, 8]}, budget=12, seed=0)
    >>> while trial := tuner.ask():
    ...     tuner.tell(trial, -abs(trial.config["depth"] - 4))
    >>> tuner.result().best_config
    {'depth': 4}
    """

    def __init__(
        self,
        space: Mapping[str, Any] | list[Mapping[str, Any]],
        *,
        budget: int,
        method: Any = "d-ttts",
        direction: Literal["maximize", "minimize"] = "maximize",
        seed: int | None = None,
        path: str | PathLike[str] | None = None,
    ) -> None:
        if direction not in SIGNS:
            raise InputError(f'direction must be "maximize" or "minimize", not {direction!r}.')
        if (budget := _options.whole_number("budget", budget)) > MAX_BUDGET:
            raise InputError(f"budget is at most {MAX_BUDGET:,} evaluations, not {budget:,}.")
        self._space, self._budget, method = space_of(space), budget, resolve(method)
        file = None if path is None else Path(path)
        saved, events = (file and journal.read(file)) or ({}, [])
        seed = saved.get("seed", secrets.randbits(32)) if seed is None else seed
        self._seed = _options.whole_number("seed", seed, 0)
        settings = {"space": self._space.describe(), "method": _describe(method)}
        settings |= {"direction": direction, "seed": self._seed, "budget": budget}  # type: ignore[dict-item]
        for name, value in settings.items():
            may_grow = name == "budget" and method._extensible and budget > saved.get(name, 0)
            if saved and saved.get(name) != value and not may_grow:
                raise InputError(
                    f"{file} holds a search whose {name} is {saved.get(name)}, not {value}. "
                    "Resume it as it was, or give this search another path."
                )
        settings["contents"] = contents = self._space.contents() if file else {}
        # A journal that has no digests is trusted as far as its names go.
        for name, digest in saved.get("contents", {}).items():
            if contents.get(name) != digest:
                raise InputError(
                    f"{file} holds a search with other choices for {name}, or with them in another "
                    "order. Resume it as it was, or give this search another path."
                )

        self._trial_log, self._lock, self._path = (
            TrialLog(SIGNS[direction]),
            threading.RLock(),
            None,
        )
        self._search = method._begin(self._trial_log, budget, len(self._space), self._seed)
        self._reservoir = self._space.reservoir(generator(self._seed, "reservoir"))
        self._drawn, self._is_used_up = 0, False
        self._replay(events, file)
        self._lost = [n for n, x in enumerate(self._trial_log.evaluations) if x.score is None]
        if file is not None:
            journal.write(file, settings, events)
            self._path = file.resolve()

    def _replay(self, events: list[journal.Entry], file: Path | None) -> None:
        for line, event in enumerate(events, 2):
            try:
                if "ask" not in event:
                    self._close(
                        event["tell"],
                        math.nan if event["score"] is None else event["score"],
                        event["error"],
                    )
                    continue
                self._search.skip()
                self._space.config(point := tuple(event["point"]))
                if self._trial_log.open(point) != event["ask"]:
                    raise InputError("two searches may have written to it at once")
                list(islice(self._reservoir, event["drawn"] - self._drawn))
                self._drawn = event["drawn"]
            except (ValueError, TypeError, LookupError) as error:
                raise InputError(f"{file} is damaged at line {line}: {error}") from error

    def __repr__(self) -> str:
        return f"<Tuner with {self._done} of {self._budget} evaluations done>"

    @property
    def _done(self) -> int:
        return len(self._trial_log.evaluations) - int(self._trial_log.tallies["pending"].sum())

    def ask(self) -> Trial | None:
        """The next evaluation, or None if there is none until more scores are told, if ever."""
        with self._lock:
            trial_log, number = self._trial_log, len(self._trial_log.evaluations)
            # What was in flight when a saved search stopped is handed out again first.
            self._lost = [n for n in self._lost if trial_log.evaluations[n].score is None]
            if self._lost:
                return self._trial(self._lost.pop(0))
            if number >= self._budget:
                return None
            proposal = self._search.propose(generator(self._seed, "ask", number))
            if proposal is Next.WAIT or proposal is Next.DONE:
                return None
            point = self._point(proposal)
            self._record({"ask": number, "point": point, "drawn": self._drawn})
            return self._trial(trial_log.open(point))

    def _trial(self, number: int) -> Trial:
        point: Any = self._trial_log.points[self._trial_log.evaluations[number].arm]
        return Trial(number, self._space.config(point))

    def _point(self, proposal: Proposal) -> Any:
        if isinstance(proposal, np.ndarray):
            return self._space.at(proposal)
        if isinstance(proposal, int):
            return self._trial_log.points[proposal]
        if proposal is Next.GUIDED and not self._is_used_up:
            self._drawn += guide.CANDIDATES
            offered = [
                x for x in islice(self._reservoir, guide.CANDIDATES) if x not in self._trial_log
            ]
            if offered:
                numbers = np.array(offered, float)
                return offered[
                    guide.most_promising(self._trial_log, numbers, self._space.unordered)
                ]
        for point in islice(self._reservoir, 1 if self._is_used_up else _TRIES_FOR_NEW):
            self._drawn += 1
            if point not in self._trial_log:
                return point
        self._is_used_up = True
        return self._trial_log.points[self._trial_log.least_tried()]

    def tell(self, trial: Trial | int, score: float | BaseException) -> None:
        """Report a trial's score. Scores may come in any order.

        Parameters
        ----------
        trial
            From `ask`, or its number.
        score
            One number. An exception, NaN or an infinity counts as a failure.
        """
        number = trial.number if isinstance(trial, Trial) else trial
        error = None
        if isinstance(score, BaseException):
            score, error = math.nan, f"{type(score).__name__}: {score}"
        elif isinstance(score, str) or np.ndim(score) or not hasattr(score, "__float__"):
            raise InputTypeError(f"A score must be one number, not {score!r:.200}.")
        with self._lock:
            self._close(number, float(score), error)

    def _close(self, number: int, score: float, error: str | None) -> None:
        evaluations = self._trial_log.evaluations
        if number not in range(len(evaluations)) or evaluations[number].score is not None:
            raise InputError(f"Trial {number!r} is not waiting for a score.")
        if is_finite := math.isfinite(score):
            self._search.learn(number, score)
        self._trial_log.close(number, score, error)
        told = {"score": score if is_finite else None, "error": evaluations[number].error}
        self._record({"tell": int(number)} | told)

    def _record(self, event: journal.Entry) -> None:
        if self._path is not None:
            journal.append(self._path, event)

    def result(self) -> result.Result:
        """The recommendation and the history so far."""
        with self._lock:
            configs = [self._space.config(point) for point in self._trial_log.points]  # type: ignore[arg-type]
            return result.of(self._search, configs)
