"""From an experiment to the document that is saved."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits import families, policies
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import archive, fingerprint, parts, state


def save(now: Experiment, path: Path) -> None:
    setup, labels = now.setup, now.setup.arms.labels
    family, function = setup.family, setup.model.function
    is_built_in = family is not None and parts.built_in(families, family.__name__) is family
    document: dict[str, Any] = {
        "model": {
            "name": (family or function).__name__ if hasattr(function, "__name__") else "model",
            "is_family": is_built_in,
            "arguments": setup.model.data_arguments,
            "defaults": list(setup.defaults.items()),
        },
        "arms": labels,
        "removed": sorted(setup.arms.removed),
        "arm_params": archive.listed({k: x[: len(labels)] for k, x in setup.arm_params.items()}),
        "sampler": parts.describe_sampler(setup),
        "policy": parts.describe(setup.policy, policies),
        "floor": setup.floor,
        "float64": setup.gamma.dtype == np.float64,
        "example": archive.listed(now.example),
        "columns": dict(now.columns),
        "streams": {"acting": now.acting.position, "looking": now.looking.position},
        "spare": setup.arms.spare,
        "data": None,
        "state": None,
    }
    if now.bandit is not None:
        chains, policy_state = now.bandit.state
        document["data"] = _data(now)
        document["state"] = {
            "revision": state.REVISION,
            "sampler": None if chains is None else state.flattened(chains),
            "gamma": setup.gamma[: len(labels)],
            "policy": state.flattened(policy_state),
        }
    archive.write(path, document)


def _data(now: Experiment) -> dict[str, Any]:
    core, history, n_arms = now.running.core, now.running.history, len(now.setup.arms.labels)
    store = history.store
    rows, counts = jax.tree.map(lambda x: np.asarray(x)[: now.size], (store.data, store.counts))
    arms = np.zeros(now.size, np.int32)
    if not core.joint:
        for arm, places in enumerate(store.places()):
            arms[places] = arm
    arms = rows.get("arm", arms)
    pulls, sums = jax.tree.map(
        lambda x: np.asarray(x)[:n_arms], (history.pulls, history.reward_sums)
    )
    return {
        "shown": archive.listed(now.shown),
        "rows": archive.listed({name: x for name, x in rows.items() if name != "arm"}),
        "arms": arms if "arm" in rows or not core.joint else None,
        "counts": counts,
        "pulls": pulls,
        "reward_sums": sums,
        "fingerprint": fingerprint.take(now, rows, arms),
    }
