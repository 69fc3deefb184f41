"""From a saved document back to an experiment. The rows are checked and stored again.

Only the present format is read here. `storage.migrations` brings earlier ones to it.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl_bandits import families, forgetting, policies, samplers
from ppl_bandits._utils import _trees
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent import maturing, precision, row_checks
from ppl_bandits.agent.experiment import Experiment, Streams
from ppl_bandits.agent.saved import fingerprint, service
from ppl_bandits.agent.saved.saving import describe_sampler
from ppl_bandits.agent.setup import Setup, configure
from ppl_bandits.data import arrays, dropping, frames, limits
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.history import Age
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.families.base import Family
from ppl_bandits.forgetting.neglect import Suspicions
from ppl_bandits.model.bound import CONTEXTS
from ppl_bandits.storage import archive, migrations, parts, plain, state
from ppl_bandits.storage.ledger import Contents

type Document = dict[str, Any]
type Model = Callable[..., Any] | None


def load(
    path: Path, model: Model, sampler: Any, policy: Any, seed: int | None, refit: bool
) -> tuple[Experiment, Contents]:
    with path.open("rb") as file:
        saved = archive.read(file, str(path))
    try:
        saved = migrations.migrated(saved)
        sampler = (
            parts.rebuild(saved["sampler"], samplers, "sampler") if sampler is None else sampler
        )
        policy = parts.rebuild(saved["policy"], policies, "policy") if policy is None else policy
        is_resumed = seed is None and saved["streams"]["is_seeded"]
        streams = _streams_of(saved["streams"]) if is_resumed else Streams.of(seed)
        setup = _setup(saved, model, sampler, policy, refit)
        return _experiment(saved, setup, streams, refit, compares=not refit)
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from error
    except _Mismatch as error:
        raise ModelError(
            f"This is not the model that {path} was saved with: {error}. Pass that model, "
            "or refit=True to learn the saved rows under this one."
        ) from None


def resumed(
    checkpoint: Document, model: Model, wanted: Setup, streams: Streams
) -> tuple[Experiment, Contents]:
    """With the options of `wanted` that do not shape what has been learnt.

    The caller is to check that the model is the same.
    """
    checkpoint = checkpoint | {"floor": wanted.floor}
    setup = _setup(checkpoint, model, wanted.sampler, wanted.policy, False)
    return _experiment(
        checkpoint, replace(setup, terms=wanted.terms), streams, refit=False, compares=False
    )


class _Mismatch(InputError):
    pass


def _experiment(
    saved: Document, setup: Setup, streams: Streams, refit: bool, compares: bool
) -> tuple[Experiment, Contents]:
    setup = replace(setup, is_float64=setup.is_float64 or saved["float64"])
    columns = {name: tuple(map(plain.as_key, keys)) for name, keys in saved["columns"].items()}
    example, contents = archive.nested(saved["example"]), service.contents_of(saved)
    unwarned = np.zeros(len(setup.arms), np.int32)
    now = service.restored(Experiment(None, setup, example, columns, streams, unwarned), saved)
    given = saved, contents, refit, compares
    return precision.attempt(_with_learning, now.with_no_young(), *given), contents


def _with_learning(
    now: Experiment, saved: Document, contents: Contents, refit: bool, compares: bool
) -> Experiment:
    setup = now.setup
    if (data := saved["data"]) is None:
        return service.with_young(now, saved, contents, refit)

    shown = archive.nested(data["shown"])
    arrays.gather(setup.model, **dict.fromkeys(CONTEXTS) | shown)
    try:
        blank = now.ready(shown)
    except ModelError as error:
        if refit or setup.family:
            raise
        raise _Mismatch(f"it does not run on the saved rows ({error})") from error
    if compares and (difference := fingerprint.difference(blank, data["fingerprint"])):
        raise _Mismatch(difference)
    if compares and not fingerprint.is_traced_alike(blank, data["fingerprint"]):
        refit = True
    now = _with_bandit(blank, saved, refit)
    if saved["serving"] is not None and not refit:
        empty = blank.running._replace(history=blank.running.history.copy())
        serving = _with_bandit(blank.with_bandit(empty), saved | saved["serving"], refit)
        now = now._replace(bandit=serving.bandit, matured=now.bandit)
    now = service.with_young(now, saved, contents, refit)
    if refit or not saved["streams"]["is_seeded"]:
        now = now._replace(backlog=now.backlog.urgent())
    return maturing.refreshed(now) if now.backlog.is_urgent else now


def _with_bandit(blank: Experiment, saved: Document, refit: bool) -> Experiment:
    now = _with_policy_state(_with_rows(blank, saved["data"]), saved)
    return _with_sampler_state(now, saved, refit)


def _streams_of(saved: Document) -> Streams:
    acting = Stream(*saved["acting"])
    streams = Streams(acting.position[0], acting.generator(), Stream(*saved["looking"]), True)
    streams.acting.bit_generator.state = saved["generator"]
    return streams


def _setup(saved: Document, model: Model, sampler: Any, policy: Any, refit: bool) -> Setup:
    described, arms = saved["model"], Arms(saved["arms"], saved["removed"])
    params, defaults = archive.nested(saved["arm_params"]), dict(described["defaults"])
    family: Any = parts.built_in(families, described["name"]) if described["is_family"] else None
    rule = saved["forget"] and parts.rebuild(saved["forget"], forgetting, "forget")
    options = {
        "forget": rule,
        "require": saved["require"],
        "terms": service.terms_of(saved),
        "categories": service.categories_of(saved),
    }
    if model is None and family is None:
        raise InputError(
            f"The agent was saved with the model {described['name']!r}, and a file holds no code. "
            "Pass it again, as in Agent.load(path, model)."
        )
    if refit and model is not None and (family or isinstance(model, Family)):
        return configure(model, arms, None, sampler, policy, saved["floor"], **options)
    if isinstance(model, Family):
        has_first_arms = saved.get("since") is None
        _check_family(model, described["name"], params, defaults, arms if has_first_arms else None)
        model = model.model
    elif family and model is not None:
        raise _Mismatch(f"that was the family {described['name']}")
    try:
        setup = configure(
            model or family.model, arms, params, sampler, policy, saved["floor"], **options
        )
    except ModelError as error:
        if refit:
            raise
        raise _Mismatch(f"its arguments do not suit ({error})") from error
    if (
        not refit
        and "position" in setup.model.optional
        and "position" not in described["arguments"]
    ):
        # An earlier release left that argument at its default.
        others = tuple(name for name in setup.model.data_arguments if name != "position")
        setup = replace(setup, model=replace(setup.model, data_arguments=others))
    if not refit and (taken := list(setup.model.data_arguments)) != described["arguments"]:
        raise _Mismatch(f"it takes {taken}, and that one took {described['arguments']}")
    setup = replace(setup, defaults=defaults)
    return setup if refit else setup.with_room(saved["room"])


def _check_family(
    given: Family, name: str, params: Document, defaults: Document, arms: Arms | None
) -> None:
    """`arms` is None once some have been forgotten, which the family may still have entries for."""
    if type(given).__name__ != name:
        raise _Mismatch(f"that was {name}")
    for key, value in given.constants.items():
        if arms is None and (value.ndim or key not in defaults):
            continue
        if arms and value.ndim and len(value) <= len(arms):
            value = given._for_arms(arms.labels[: len(value)])[key]
        # Arms that were added later have constants of their own.
        first = (
            params[key][: len(value)]
            if value.ndim
            else np.asarray(defaults.get(key, params[key][0]))
        )
        if first.shape != value.shape or not np.allclose(first, value, atol=0):
            raise _Mismatch(f"its {key} was {first.tolist()!r:.200}")


def _with_rows(now: Experiment, data: Document) -> Experiment:
    bandit, weights, arms, ageing = now.running, data["weights"], data["arms"], data["ageing"]
    evaluator, history = bandit.evaluator, bandit.history
    if arms is None and (not history.joint or "arm" in evaluator.row):
        raise InputError(
            "The saved model took no `arm`, so its rows do not say which arm they had."
        )
    if size := len(weights):
        limits.check_rows(size, evaluator.row)
        arms = np.zeros(size, np.int32) if arms is None else arms
        given = frames.as_stored(archive.nested(data["rows"]), evaluator.row, now.columns)
        rows = row_checks.checked_rows(evaluator, arms, given)
        weights = (arrays.as_weights if ageing else arrays.as_counts)(weights, size)
        history = history.stored(arms, rows, weights, ageing and ageing["clocks"])
    history = history._replace(pulls=data["pulls"].astype(np.int64), total=data["total"])
    if ageing:
        age, masses, kept = Age(**ageing["age"]), ageing["masses"], ageing["compacted"]
        history = history._replace(masses=masses, age=age, compacted=kept)
    # The sums as they were, to the last digit. Rows with no arm could not give them at all.
    if history.reward_sums is not None and data["reward_sums"] is not None:
        history = history._replace(reward_sums=data["reward_sums"].astype(float))
    # Those of a model that was not joint may be waiting to be dropped.
    if history.joint and history.pulls[vacant := list(now.setup.arms.vacant)].any():
        history = dropping.emptied(history, vacant)
    return now.with_bandit(bandit._replace(history=history))


def _with_policy_state(now: Experiment, saved: Document) -> Experiment:
    """With the saved state if it is this policy's and fits, and otherwise with a new start."""
    kept, bandit = saved["state"], now.running
    is_same = parts.are_same(parts.describe(now.setup.policy, policies), saved["policy"], policies)
    if not is_same or kept["revision"] != state.REVISION:
        return now
    found = _trees.from_named_arrays(state.by_name(kept["policy"]), bandit.chooser.state)
    if found is None:
        return now
    chooser = bandit.chooser._replace(state=jax.device_put(found[0]))
    return now.with_bandit(bandit._replace(chooser=chooser))


def _with_sampler_state(now: Experiment, saved: Document, refit: bool) -> Experiment:
    """The same for the sampler. Posteriors that are None are fitted on the rows at first use."""
    setup, kept, bandit = now.setup, saved["state"], now.running
    unfitted = now.with_bandit(bandit._replace(posteriors=None))  # type: ignore[arg-type]
    if refit or kept["sampler"] is None or setup.is_float64 != saved["float64"]:
        return unfitted
    is_same = parts.are_same(describe_sampler(setup), saved["sampler"], samplers)
    if not is_same or not np.allclose(setup.gamma, kept["gamma"]):
        return unfitted

    posteriors = None
    if kept["revision"] == state.REVISION:
        posteriors = bandit.posteriors.load(state.by_name(kept["sampler"]), bandit.history)
    if posteriors is None:
        warnings.warn(
            "The sampler's state has changed shape since it was saved, so it starts again "
            "on the saved rows. Nothing learnt is lost, but the random choices will differ.",
            skip_file_prefixes=(str(Path(__file__).parents[2]),),
        )
        return unfitted
    limits.check_observations(bandit.history.observed.sum(), setup.capabilities.most_observations)
    suspicions = Suspicions(*kept.get("suspicions", ()))
    now = now._replace(watches=service.watches_of(kept["watches"]), suspicions=suspicions)
    return now.with_bandit(bandit._replace(posteriors=posteriors))
