"""From a saved document back to an experiment. The rows are checked and stored again."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits import families, policies, samplers
from ppl_bandits._numerics import RunningSum, padded
from ppl_bandits.agent import frames, inputs, learning, roster
from ppl_bandits.agent.arms import Arms
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import archive, fingerprint, parts, state
from ppl_bandits.agent.setup import Setup, configure
from ppl_bandits.agent.streams import Stream
from ppl_bandits.errors import FLOAT64_ADVICE, ModelError
from ppl_bandits.families.base import Family

type Document = dict[str, Any]
type Model = Callable[..., Any] | None


def load(
    path: Path, model: Model, sampler: Any, policy: Any, seed: int | None, refit: bool
) -> Experiment:
    saved = archive.read(path)
    try:
        return _experiment(saved, model, sampler, policy, seed, refit)
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}.") from error
    except _Mismatch as error:
        raise ModelError(
            f"This is not the model that {path} was saved with: {error}. Pass that model, "
            "or refit=True to learn the saved rows under this one."
        ) from None


class _Mismatch(Exception):
    pass


def _experiment(
    saved: Document, model: Model, sampler: Any, policy: Any, seed: int | None, refit: bool
) -> Experiment:
    if saved["float64"] and jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise ValueError(f"The agent was saved in float64, and would lose digits. {FLOAT64_ADVICE}")
    sampler = parts.rebuild(saved["sampler"], samplers, "sampler") if sampler is None else sampler
    policy = parts.rebuild(saved["policy"], policies, "policy") if policy is None else policy
    setup = _setup(saved, model, sampler, policy, refit)
    setup = setup if refit else roster.with_spare_places(setup, saved["spare"])
    streams = [Stream(*saved["streams"][name]) for name in ("acting", "looking")]
    acting, looking = streams if seed is None else Stream.spawn(seed, 2)
    columns = {name: tuple(keys) for name, keys in saved["columns"].items()}
    example, unwarned = archive.nested(saved["example"]), np.zeros(len(setup.arms), np.int32)
    now = Experiment(setup, example, columns, acting, looking, unwarned)
    if (data := saved["data"]) is None:
        return now

    shown = archive.nested(data["shown"])
    inputs.gather(setup.model, **dict.fromkeys(inputs.CONTEXTS) | shown)
    try:
        now = now.ready(shown)
    except ModelError as error:
        if refit or setup.family:
            raise
        raise _Mismatch(f"it does not run on the saved rows ({error})") from error
    if not refit and (difference := fingerprint.difference(now, data["fingerprint"])):
        raise _Mismatch(difference)
    return _with_state(_with_rows(now, data), saved, refit)


def _setup(saved: Document, model: Model, sampler: Any, policy: Any, refit: bool) -> Setup:
    described, arms = saved["model"], Arms(saved["arms"], saved["removed"])
    params, defaults = archive.nested(saved["arm_params"]), dict(described["defaults"])
    family: Any = parts.built_in(families, described["name"]) if described["is_family"] else None
    if model is None and family is None:
        raise ValueError(
            f"The agent was saved with the model {described['name']!r}, and a file holds no code. "
            "Pass it again, as in Agent.load(path, model)."
        )
    if refit and model is not None and (family or isinstance(model, Family)):
        return configure(model, arms, None, sampler, policy, saved["floor"])
    if isinstance(model, Family):
        _check_family(model, described["name"], params, defaults)
        model = model.model
    elif family and model is not None:
        raise _Mismatch(f"that was the family {described['name']}")
    try:
        setup = configure(model or family.model, arms, params, sampler, policy, saved["floor"])
    except ModelError as error:
        if refit:
            raise
        raise _Mismatch(f"its arguments do not suit ({error})") from error
    if not refit and (taken := list(setup.model.data_arguments)) != described["arguments"]:
        raise _Mismatch(f"it takes {taken}, and that one took {described['arguments']}")
    return replace(setup, defaults=defaults)


def _check_family(given: Family, name: str, params: Document, defaults: Document) -> None:
    if type(given).__name__ != name:
        raise _Mismatch(f"that was {name}")
    for key, value in given.constants.items():
        # Arms that were added later have constants of their own.
        first = (
            params[key][: len(value)]
            if value.ndim
            else np.asarray(defaults.get(key, params[key][0]))
        )
        if first.shape != value.shape or not np.allclose(first, value, atol=0):
            raise _Mismatch(f"its {key} was {first.tolist()!r:.200}")


def _with_rows(now: Experiment, data: Document) -> Experiment:
    bandit, counts, arms = now.running, data["counts"], data["arms"]
    core, history = bandit.core, bandit.history
    if arms is None and (not core.joint or "arm" in core.density.row):
        raise ValueError(
            "The saved model took no `arm`, so its rows do not say which arm they had."
        )
    if size := len(counts):
        arms = np.zeros(size, np.int32) if arms is None else arms
        given = frames.as_stored(archive.nested(data["rows"]), core.density.row, now.columns)
        packed = learning.with_room(now.packed, size)
        rows = learning.checked_rows(packed, arms, given)
        history = learning.recorded(packed, arms, rows, counts).bandit.history
    if data["arms"] is None:
        sums = data["reward_sums"] and RunningSum(*data["reward_sums"])
        pulls, sums = jax.tree.map(
            lambda x: jax.device_put(padded(x, core.n_arms)), (data["pulls"], sums)
        )
        history = history._replace(pulls=pulls, reward_sums=sums)
    total = int(counts.sum(dtype=np.int64))
    return now._replace(held=bandit._replace(history=history), size=size, total=total)


def _with_state(now: Experiment, saved: Document, refit: bool) -> Experiment:
    """With the saved chains and policy state where they fit. Other chains start on the rows."""
    setup, kept, (fresh_chains, policy_state) = now.setup, saved["state"], now.running.state
    is_current, chains = kept["revision"] == state.REVISION, None
    same_sampler = not refit and parts.describe_sampler(setup) == saved["sampler"]
    same_sampler = same_sampler and np.allclose(setup.gamma[: len(kept["gamma"])], kept["gamma"])
    if same_sampler and kept["sampler"] is not None:
        if is_current and (found := state.restored(kept["sampler"], fresh_chains)):
            (chains,) = found
        else:
            warnings.warn(
                "The sampler's state has changed shape since it was saved, so it starts again "
                "on the saved rows. Nothing learnt is lost, but the random choices will differ.",
                stacklevel=5,
            )
    same_policy = parts.describe(setup.policy, policies) == saved["policy"]
    if is_current and same_policy and (found := state.restored(kept["policy"], policy_state)):
        (policy_state,) = found
    return now._replace(held=now.running._replace(state=(chains, policy_state)))
