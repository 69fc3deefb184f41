"""Between the entries of a decision log and what users give and get."""

import json
import math
import time
import uuid
from collections.abc import Mapping
from datetime import datetime
from numbers import Integral, Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import each
from ppl_bandits.agent import reading, row_checks, updates
from ppl_bandits.agent.decision_log import Entry, Terms
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.data import arrays, categories, frames
from ppl_bandits.errors import InputError, InputTypeError

if TYPE_CHECKING:
    import pandas

COLUMNS = ("id", "time", "arm", "probability", "reward", "status", "among", "arm_context")


def read_terms(timeout: Any, default_reward: Any, max_waiting: Any, max_log: Any) -> Terms:
    if timeout is not None:
        timeout = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
        if isinstance(timeout, bool) or not isinstance(timeout, Real) or not 0 < timeout < math.inf:  # type: ignore[operator]
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        timeout = float(timeout)
    if default_reward is not None:
        default_reward = plain_reward(default_reward, None, "default_reward")
    sizes = {"max_waiting": max_waiting, "max_log": max_log}
    return Terms(timeout, default_reward, *map(_options.whole_number, sizes, sizes.values()))


def plain_reward(reward: Any, columns: frames.Columns | None, name: str = "reward") -> Any:
    """In Python's own numbers, lists and dicts."""
    if type(reward) in (int, float):
        return reward
    reward = frames.of_one_row(name, reward)
    reward = reward if columns is None else frames.picked(name, reward, columns)
    return each(np.ndarray.tolist, arrays.as_arrays(name, reward))


def seconds(now: Any) -> float:
    if now is None:
        return time.time()
    now = now.timestamp() if isinstance(now, datetime) else now
    if isinstance(now, bool) or not isinstance(now, Real) or not math.isfinite(now):
        raise InputError(f"now must be a datetime or a number of seconds, not {now!r}.")
    return float(now)


def checked_id(id: Any) -> str | int:
    if isinstance(id, bool) or not isinstance(id, str | Integral | uuid.UUID):
        raise InputTypeError(f"A decision's id must be text or an integer, not {id!r:.200}.")
    return int(id) if isinstance(id, Integral) else str(id)


def new_id() -> str:
    """Never from the agent's seed, or a restart from an old save would hand it out again."""
    return uuid.uuid4().hex


def request_text(now: Experiment, context: Any, arm_context: Any, among: list[Any] | None) -> str:
    """A request that has been read once, with its levels as text since they may get codes later."""
    if context is None and arm_context is None and among is None:
        return ""

    def plain(name: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value if value is None else arrays.as_arrays(name, value).tolist()
        return {
            str(key): categories.as_levels(key, x) if key in now.categories else plain(name, x)
            for key, x in value.items()
        }

    context = frames.picked("context", frames.of_one_row("context", context), now.columns)
    if arm_context is not None:
        arms = now.setup.arms
        among = arms.at(arms.present) if among is None else among
        arm_context = frames.of_candidates(arm_context, among, arms.labels)
        arm_context = frames.picked("arm_context", arm_context, now.columns)
    parts = plain("context", context), plain("arm_context", arm_context), among
    return json.dumps(parts, separators=(",", ":"))


def _request(entry: Entry, columns: frames.Columns) -> tuple[Any, Any, list[Any] | None]:
    if not entry.request:
        return None, None, None

    def named(name: str, value: Any) -> Any:
        # JSON has turned any integer keys into text.
        return {key: value[str(key)] for key in columns[name]} if type(value) is dict else value

    context, arm_context, among = json.loads(entry.request)
    return named("context", context), named("arm_context", arm_context), among


def _row(entry: Entry, reward: Any, columns: frames.Columns) -> dict[str, Any]:
    context, arm_context, among = _request(entry, columns)
    if arm_context is not None and among is not None:
        place = among.index(entry.arm)
        arm_context = each(lambda entries: entries[place], arm_context)
    return {"reward": reward, "context": context, "arm_context": arm_context}


def check_default(now: Experiment, entry: Entry) -> None:
    """Now, and not when decisions have piled up that could then never expire."""
    if (reward := now.decisions.terms.default_reward) is not None:
        try:
            now, data = reading.one_row(now, **_row(entry, reward, now.columns))
            arm = now.setup.arms.indices([entry.arm])
            row_checks.checked_rows(now.running.evaluator, arm, data)
        except InputError as error:
            raise InputError(f"default_reward does not suit the model. {error}") from error


def reported(now: Experiment, entry: Entry, reward: Any) -> tuple[Experiment, list[Entry]]:
    """With a decision's outcome learnt, and its entry as it is then to be logged."""
    arm = now.setup.arms.index(entry.arm)
    after = updates.with_outcome(now, arm, _row(entry, reward, now.columns), 1.0)
    return after, [entry._replace(reward=plain_reward(reward, after.columns), status="reported")]


def expired(now: Experiment, entries: list[Entry]) -> tuple[Experiment, list[Entry]]:
    """The same for decisions that get the default reward, if there is one."""
    reward = now.decisions.terms.default_reward
    if reward is not None and len(entries) == 1:
        now = reported(now, entries[0], reward)[0]
    elif reward is not None and entries:
        rows = [_row(entry, reward, now.columns) for entry in entries]
        given = {k: None if x is None else [row[k] for row in rows] for k, x in rows[0].items()}
        arms = now.setup.arms.indices([entry.arm for entry in entries])
        now = updates.with_outcomes(now, arms, given, None, None)
    return now, [entry._replace(reward=reward, status="expired") for entry in entries]


def context_column(key: Any) -> Any:
    """The log's name for a named column of the context."""
    return f"context.{key}" if key in COLUMNS or str(key).startswith("reward.") else key


def table(entries: list[Entry], columns: frames.Columns) -> "pandas.DataFrame":
    import pandas

    entries = sorted(entries, key=attrgetter("number"))
    found: dict[Any, Any] = {name: list(map(attrgetter(name), entries)) for name in COLUMNS[:6]}
    rewards, status = found.pop("reward"), found.pop("status")
    if keys := next((x for x in rewards if isinstance(x, dict)), None):
        found |= {f"reward.{key}": [x[key] if x else np.nan for x in rewards] for key in keys}
    else:
        found["reward"] = [np.nan if x is None else x for x in rewards]
    found["status"] = status

    requests = [_request(entry, columns) for entry in entries]
    contexts, arm_contexts, amongs = zip(*requests, strict=True) if requests else ((), (), ())
    first = contexts[0] if contexts else None
    if isinstance(first, dict):
        found |= {context_column(key): [x[key] for x in contexts] for key in first}
    elif np.ndim(first) == 1:  # type: ignore[arg-type]
        found |= {f"context_{i}": column for i, column in enumerate(np.array(contexts).T)}
    elif first is not None:
        found["context"] = contexts
    for name, column in (("among", amongs), ("arm_context", arm_contexts)):
        if any(x is not None for x in column):
            found[name] = pandas.Series(column, dtype=object)
    return pandas.DataFrame(found)
