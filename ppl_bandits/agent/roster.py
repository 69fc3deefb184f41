"""Arms that come and go."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits import _options
from ppl_bandits._numerics import Tree, is_key, padded
from ppl_bandits.agent import inputs, limits
from ppl_bandits.agent.arms import Arms, Label, as_list
from ppl_bandits.agent.core import Bandit, Core, History
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.errors import ModelError


def remove(now: Experiment, label: Label) -> Experiment:
    arms = now.setup.arms
    index = arms.index(label)
    if index in arms.removed:
        raise ValueError(f"{label!r} has already been removed.")
    if len(arms.present) == 1:
        raise ValueError(f"{label!r} is the last arm. Add another before removing it.")
    return _with_removed(now, arms.removed | {index})


def _with_removed(now: Experiment, removed: frozenset[int]) -> Experiment:
    setup, bandit = now.setup, now.bandit
    if bandit is not None:
        bandit = bandit._replace(state=(bandit.state[0], fresh_policy_state(bandit.core)))
    arms = Arms(setup.arms.labels, removed, setup.arms.spare)
    return now._replace(setup=replace(setup, arms=arms), held=bandit)


def fresh_policy_state(core: Core) -> Tree:
    return jax.tree.map(jnp.asarray, core.policy.init(core.n_arms))


def add(now: Experiment, label: Label, params: Mapping[str, Any]) -> Experiment:
    (label,) = Arms(as_list([label])).labels
    if label in now.setup.arms:
        return _bring_back(now, label, params)
    setup, before = _grown(now.setup, label, params), now.bandit
    index = len(now.setup.arms.labels)
    now = now._replace(setup=setup, warned=padded(now.warned[:index], len(setup.arms)))
    if before is None:
        return now

    core, targets = setup.describe(now.shown)
    limits.check_state(core, targets)
    if core.density.row != before.core.density.row:
        raise ModelError(f"With {label!r} the model needs its data in other types than before.")
    chains = before.state[0]
    if core.density != before.core.density or (core.joint and setup.params):
        chains = None
    elif chains is not None and not core.joint:
        fresh = setup.begin(now.acting.first_key, core, targets).state[0]
        chains = jax.device_put(jax.tree.map(partial(_spliced, index), chains, fresh))
    history = _regrouped(before.history, partial(padded, size=core.n_arms), core.joint)
    return now._replace(held=Bandit(core, targets, (chains, fresh_policy_state(core)), history))


def _bring_back(now: Experiment, label: Label, params: Mapping[str, Any]) -> Experiment:
    setup = now.setup
    if (index := setup.arms.index(label)) not in setup.arms.removed:
        raise ValueError(f"{label!r} is already an arm.")
    own = setup.arm_params | ({"gamma": setup.gamma} if has_gamma_by_arm(setup.sampler) else {})
    for name, value in params.items():
        if name not in own or not np.array_equal(
            np.array(value, own[name].dtype), own[name][index]
        ):
            raise ValueError(
                f"{label!r} was removed, and comes back as it was, so it cannot take "
                f"{name}={value!r}. Give a changed arm a new label."
            )
    return _with_removed(now, setup.arms.removed - {index})


def _grown(setup: Setup, label: Label, given: Mapping[str, Any]) -> Setup:
    model, index = setup.model, len(setup.arms.labels)
    if "arm" in model.data_arguments and model.n_arms is None and not setup.params:
        raise ModelError(
            "The model takes `arm`, but nothing tells it how many arms there are. Give it an "
            "argument `n_arms`, and use that for the size of its plate."
        )
    entries = _constants(setup, label, given)

    def extended(column: np.ndarray, entry: np.ndarray) -> np.ndarray:
        joined = np.concatenate([column[:index], entry])
        return joined.astype(jax.dtypes.canonicalize_dtype(joined.dtype))

    params = {name: extended(x, entries[name]) for name, x in setup.arm_params.items()}
    gamma = entries["gamma"] if has_gamma_by_arm(setup.sampler) else setup.gamma[:1]
    grown = replace(
        setup,
        model=replace(model, n_arms=model.n_arms and index + 1),
        arms=Arms([*setup.arms.labels, label], setup.arms.removed),
        params=inputs.one_row(params) if model.joint else params,
        gamma=setup.gamma if model.joint else extended(setup.gamma, gamma),
    )
    if model.joint or model.n_arms:
        return grown
    return with_spare_places(grown, _room_for(index + 1) - index - 1)


def with_spare_places(setup: Setup, spare: int) -> Setup:
    """They repeat the newest arm's constants, since they too are drawn from."""
    if not spare:
        return setup
    arms = Arms(setup.arms.labels, setup.arms.removed, spare)
    params, gamma = jax.tree.map(
        lambda x: padded(x, len(arms), "edge"), (setup.params, setup.gamma)
    )
    return replace(setup, arms=arms, params=params, gamma=gamma)


def _room_for(arms: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., since each new number of places compiles again."""
    power = 1 << max(arms - 1, 7).bit_length()
    return 3 * power // 4 if 8 < arms <= 3 * power // 4 else power


def _constants(setup: Setup, label: Label, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A new arm's constants, each with a leading axis of 1."""
    shapes = {name: x.shape[1:] for name, x in setup.arm_params.items()}
    by_arm = has_gamma_by_arm(setup.sampler)
    shapes |= {"gamma": ()} if by_arm else {}
    values: dict[str, Any] = setup.defaults | dict(given)
    if values.keys() != shapes.keys():
        raise TypeError(
            f"Each arm has the constants {sorted(shapes)}, but for {label!r} "
            f"there are {sorted(values)}. Pass them by name, as in add_arm(label, price=9)."
        )
    entries = {name: Arms([label]).one_each(name, [value]) for name, value in values.items()}
    for name, entry in entries.items():
        if entry.shape[1:] != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, not {entry.shape[1:]}.")
    if by_arm:
        _options.positive("gamma", values["gamma"])
    if family := setup.family:
        family(**{k: entries[k] if shapes[k] else values[k] for k in setup.params})
        for name in family.common:
            if not np.allclose(entries[name], setup.arm_params[name][0]):
                raise ValueError(f"All arms of {family.__name__} share one {name}.")
    return entries


def _spliced(index: int, old: jax.Array, new: jax.Array) -> Any:
    # Random keys, which a sampler may keep, have no NumPy form.
    join = jnp if is_key(old) else np
    return join.concatenate([_on_host(old)[:index], _on_host(new)[index:]])


def _on_host(leaf: jax.Array) -> Any:
    return leaf if is_key(leaf) else np.asarray(leaf)


def _regrouped(history: History, change: Any, joint: bool) -> History:
    by_arm = jax.device_put(jax.tree.map(change, (history.pulls, history.reward_sums)))
    return History(history.store if joint else history.store.regrouped(change), *by_arm)


def present_only(setup: Setup, bandit: Bandit) -> tuple[Setup, Bandit]:
    """The bandit as though the present arms were all, though a joint model keeps every row."""
    present, joint = setup.arms.present, bandit.core.joint
    if len(present) == len(setup.arms):
        return setup, bandit

    def pick(leaf: jax.Array) -> Any:
        return _on_host(leaf)[present]

    chains, arms = bandit.state[0], Arms(setup.arms.at(present))
    if joint:
        has_use = "arm" in setup.model.data_arguments or setup.params or setup.model.n_arms
        setup = replace(setup, arms=arms, indices=tuple(present.tolist()) if has_use else None)
    else:
        params, gamma, chains = jax.tree.map(pick, (setup.params, setup.gamma, chains))
        setup = replace(setup, arms=arms, params=params, gamma=gamma)
    core, history = setup.core(bandit.core.density), _regrouped(bandit.history, pick, joint)
    state = jax.device_put(chains), fresh_policy_state(core)
    return setup, Bandit(core, setup.targets(core.density), state, history)
