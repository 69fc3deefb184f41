"""From the arguments of `decide` and `report` to what a ledger keeps, and from that to outcomes."""

import math
import os
import time
import uuid
import warnings
from datetime import datetime, timedelta
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import each
from ppl_bandits.data import arrays, frames
from ppl_bandits.data.arms import Arms, Label, as_list
from ppl_bandits.errors import InputError, InputTypeError
from ppl_bandits.storage import plain
from ppl_bandits.storage.events import Entry, Id, Terms

_DAY = 86_400
# About the year 10,000. Today in milliseconds is far past it.
_LATEST = 2.5e11


def read_terms(timeout: Any, default_reward: Any, max_waiting: Any, max_log: Any) -> Terms:
    if default_reward is not None:
        if timeout is None:
            raise InputError(
                "default_reward needs a timeout, after which a decision gets it. Without one only "
                "the rewards that come would be learnt, and every arm would look too good."
            )
        reward = frames.of_one_row("default_reward", default_reward)
        default_reward = each(np.ndarray.tolist, arrays.as_arrays("default_reward", reward))
    sizes = {"max_waiting": max_waiting, "max_log": max_log}
    timeout = None if timeout is None else _duration(timeout)
    return Terms(timeout, default_reward, *map(_options.whole_number, sizes, sizes.values()))


def _is_number(value: Any) -> bool:
    # NumPy's timedelta counts as an integer.
    is_real = isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)
    return is_real and math.isfinite(value)


def _duration(timeout: Any) -> float:
    length = timeout
    if isinstance(length, np.timedelta64) and np.datetime_data(length.dtype)[0] != "generic":
        length = length.astype("timedelta64[us]").item()
    length = length.total_seconds() if isinstance(length, timedelta) else length
    if not _is_number(length) or length <= 0:
        raise InputError(
            f"timeout must be a timedelta or a number of seconds above 0, not {timeout!r}."
        )
    return float(length)


def seconds(now: Any) -> float:
    """A time with no zone is local, as in `datetime`. pandas itself would take it for UTC."""
    if now is None:
        return time.time()
    if type(now) in (int, float) and abs(now) < _LATEST:
        return float(now)
    moment = now.astype("datetime64[us]").item() if isinstance(now, np.datetime64) else now
    if isinstance(moment, datetime) and moment == moment:
        return datetime.timestamp(moment)
    if isinstance(now, np.datetime64) or not _is_number(now) or abs(now) >= _LATEST:
        raise InputError(f"now must be a datetime or a number of seconds, not {now!r}.")
    return float(now)


def checked_id(id: Any) -> Id:
    if type(id) is str:
        return id
    if isinstance(id, bool) or not isinstance(id, str | Integral | uuid.UUID):
        raise InputTypeError(f"A decision's id must be text or an integer, not {id!r:.200}.")
    return int(id) if isinstance(id, Integral) else str(id)


def checked_arm(arm: Any) -> Label:
    (label,) = as_list([arm])
    if not isinstance(label, str | int | float):
        raise InputTypeError(f"arm must be the label of one arm, not {arm!r:.200}.")
    return label  # type: ignore[return-value]


def new_id() -> str:
    """Never from the agent's seed, or a restart from an old save would hand it out again."""
    return os.urandom(16).hex()


def request_text(arms: Arms, context: Any, arm_context: Any, among: list[Label] | None) -> str:
    """The whole request, with the columns that the model does not read."""
    if context is None and arm_context is None and among is None:
        return ""
    if arm_context is not None:
        among = arms.at(arms.present) if among is None else among
        arm_context = frames.of_candidates(arm_context, among, arms.labels)
    context = frames.of_one_row("context", context)
    return plain.as_text([plain.plain(context), plain.plain(arm_context), among])


def kept_reward(reward: Any) -> Any:
    """The whole of it too, in Python's own numbers, lists and dicts."""
    if type(reward) in (int, float):
        return reward
    return plain.from_text(plain.as_text(plain.plain(frames.of_one_row("reward", reward))))


def request_in(text: str) -> list[Any]:
    """An entry's context, its arm_context and its candidates."""
    return plain.from_text(text) if text else [None, None, None]


# The entries of a slate come one after another. Those who call this leave its result as it is.
_shared_request = lru_cache(1)(request_in)


def outcome_of(entry: Entry, reward: Any) -> dict[str, Any]:
    """The arguments of the update that it makes with this reward."""
    context, arm_context, among = _shared_request(entry.request)
    if arm_context is not None:
        place, size = among.index(entry.arm), len(among)
        # A column that the model does not read need not have an entry for each candidate.
        arm_context = each(
            lambda x: x[place] if type(x) is list and len(x) == size else x, arm_context
        )
    outcome = {"reward": reward, "context": context, "arm_context": arm_context}
    return outcome | {"position": entry.position} if entry.position else outcome


def entry_for(made: list[Entry], arm: Label | None) -> Entry:
    """That one of a decision's entries which a reward is for."""
    id, arms = made[0].id, [entry.arm for entry in made]
    if arm is None and len(made) > 1:
        raise InputError(
            f"Decision {id!r:.80} is a slate of {arms!r:.200}. Say which of them the reward is "
            "for, as in report(id, reward, arm=...)."
        )
    if arm is not None and arm not in arms:
        raise InputError(f"Decision {id!r:.80} served {arms!r:.200}, and not {arm!r:.80}.")
    return made[0 if arm is None else arms.index(arm)]


def is_default(reward: Any, default: Any) -> bool:
    """Whether a reward that has been checked says no more than silence would."""
    if type(default) is dict:
        return type(reward) is dict and all(
            is_default(reward.get(k), x) for k, x in default.items()
        )
    if type(default) is list and type(reward) is list:
        return all(map(is_default, reward, default))
    return reward == default or (default != default and (reward is None or reward != reward))


def warn_if_postdated(oldest: Entry | None, time: float, terms: Terms) -> None:
    if oldest and terms.default_reward is not None and oldest.time > time + _DAY:
        warnings.warn(
            f"Decision {oldest.id!r:.80} is dated {(oldest.time - time) / _DAY:,.0f} days ahead, "
            "so it does not expire, and no later one matures. Settle it with report.",
            stacklevel=3,
        )


def check_form(entry: Entry, latest: Entry | None) -> None:
    """Refuse a context with names after one without, and the reverse."""
    if latest is None:
        return
    ours, theirs = entry.request[:2], latest.request[:2]
    if (ours == "[{") != (theirs == "[{") and not {ours, theirs} & {"", "[n"}:
        then = "with" if theirs == "[{" else "without"
        raise InputError(
            f"Earlier decisions had contexts {then} names for their columns. They all go into one "
            "log, so this one must come in the same form."
        )
