"""From an experiment to the document that is saved."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import jax

from ppl_bandits import families, forgetting, policies, samplers
from ppl_bandits._utils import _trees
from ppl_bandits._utils._files import replacing
from ppl_bandits.agent import maturing
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import fingerprint, service
from ppl_bandits.agent.setup import Setup, has_gamma_by_arm
from ppl_bandits.storage import archive, parts, state
from ppl_bandits.storage.ledger import Contents


def save(now: Experiment, contents: Contents, path: Path) -> None:
    found = document(now, contents)
    if now.bandit is not None:
        found["data"]["fingerprint"] = fingerprint.take(maturing.matured_only(now))
    with replacing(path) as file:
        archive.write(file, found)


def document(now: Experiment, contents: Contents) -> dict[str, Any]:
    """All but the model's fingerprint, which may take a compilation. A checkpoint needs none."""
    setup, labels = now.setup, now.setup.arms.labels
    family, function = setup.family, setup.model.function
    is_built_in = family is not None and parts.built_in(families, family.__name__) is family
    found: dict[str, Any] = {
        "model": {
            "name": (family or function).__name__ if hasattr(function, "__name__") else "model",
            "is_family": is_built_in,
            "arguments": setup.model.data_arguments,
            "defaults": list(setup.defaults.items()),
        },
        "arms": labels,
        "removed": sorted(setup.arms.removed),
        "since": None if now.since is None else list(now.since.items()),
        "arm_params": archive.listed(setup.arm_params),
        "sampler": describe_sampler(setup),
        "policy": parts.describe(setup.policy, policies),
        "floor": setup.floor,
        "forget": setup.forget and parts.describe(setup.forget, forgetting),
        "require": setup.require,
        **service.described(now, contents),
        "float64": setup.is_float64,
        "example": archive.listed(now.example),
        "columns": dict(now.columns),
        "streams": {
            "acting": (now.streams.entropy, 1),
            "looking": now.streams.read_only.position,
            "generator": now.streams.acting.bit_generator.state,
            "is_seeded": now.streams.is_seeded,
        },
        "room": setup.room,
    }
    # The bandit that serves can be made again. It is kept so that a seeded agent resumes exactly.
    serving = _bandit(now) if now.matured is not None and now.streams.is_seeded else None
    return found | _bandit(maturing.matured_only(now)) | {"serving": serving}


def _bandit(now: Experiment) -> dict[str, Any]:
    if now.bandit is None:
        return {"data": None, "state": None}
    posteriors = now.bandit.posteriors
    kept = {
        "revision": state.REVISION,
        "sampler": posteriors and state.listed(posteriors.save()),
        "gamma": now.setup.gamma,
        "policy": state.listed(_trees.named_arrays(now.bandit.chooser.state)),
        "watches": service.listed_watches(now.watches),
        "suspicions": now.suspicions,
    }
    return {"data": _data(now), "state": kept}


def describe_sampler(setup: Setup) -> parts.Record:
    """A gamma for each arm comes from the setup, which has those of arms that were added."""
    overrides = {"gamma": setup.gamma} if has_gamma_by_arm(setup.sampler) else {}
    return parts.describe(setup.sampler, samplers, **overrides)


def _data(now: Experiment) -> dict[str, Any]:
    history = now.running.history
    own = history.buffers.weights, history.buffers.arms, history.buffers.clocks
    rows, (weights, arms, clocks) = (
        history.as_given(),
        jax.tree.map(itemgetter(slice(now.size)), own),
    )
    ageing = None
    if history.is_weighted:
        ageing = {"age": history.age._asdict(), "masses": history.masses, "clocks": clocks}
        ageing["compacted"] = history.compacted
    return {
        "shown": archive.listed(now.shown),
        "rows": archive.listed({name: x for name, x in rows.items() if name != "arm"}),
        "arms": arms if history.knows_arms else None,
        "weights": weights,
        "ageing": ageing,
        "total": history.total,
        "pulls": history.pulls,
        "reward_sums": history.reward_sums,
    }
