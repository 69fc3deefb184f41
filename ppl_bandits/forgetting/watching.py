"""Watches new rows for a change, under `forget="auto"`, and forgets what came before one."""

import warnings
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl_bandits._utils._numerics import Tree, each
from ppl_bandits.bandit import Bandit
from ppl_bandits.data.arms import Label
from ppl_bandits.forgetting import detection, fading, neglect
from ppl_bandits.forgetting.detection import EVERY_ARM, Alarm, Steps, Watch
from ppl_bandits.forgetting.rules import Adaptive, ChangeWarning
from ppl_bandits.model.programs import as_request

if TYPE_CHECKING:
    import pandas

MAX_CHANGES = 1000
_LONGEST_STRETCH, _SHORTEST_STRETCH = 1024, 4
# The draws can give the likelihood of a batch of totals only if the posterior already has about as
# many observations for each parameter as this share of the batch's.
_KNOWN_FOR_A_BATCH = 0.25
# A change in one arm casts doubt on the others, which are seldom pulled and so could not show one.
# Their earlier rows keep this share of their weight, and more if there are over a few arms.
_DOUBT, _FEW_ARMS = 0.15, 4
# The rows that raised an alarm were picked for being extreme. At full weight, a run of bad luck
# could starve the best arm for good.
_PICKED = 0.3
_DRAWS_COMPARED = 15


class Change(NamedTuple):
    """One that was found. `arm` is None if it was in a joint model as a whole."""

    arm: Label | None
    observation: int
    noticed: int
    run: int = 0


class Raised(NamedTuple):
    """An alarm, the posterior whose watch raised it, and the arm of the row that did."""

    alarm: Alarm
    posterior: int
    arm: int


def stretches(bandit: Bandit, arms: np.ndarray) -> int:
    """How many of these rows to watch before the draws need the posterior to learn them."""
    history, model = bandit.history, bandit.model
    owners = history.posterior_of(arms[: _LONGEST_STRETCH * min(model.n_posteriors, 64)])
    order = np.argsort(owners, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
    allowed = (history.sizes // (2 + model.density.dim)).clip(_SHORTEST_STRETCH, _LONGEST_STRETCH)
    return int(np.append(turns >= allowed[owners], True).argmax())


def watched(
    bandit: Bandit,
    rule: Adaptive,
    watches: dict[int, Watch],
    entropy: int,
    arms: np.ndarray,
    rows: Tree,
    counts: np.ndarray,
) -> tuple[dict[int, Watch], list[Raised], np.ndarray]:
    """The watches after rows that are yet to be learnt, and the alarms that those raise.

    Also each row's `neglect.prospects`, which for totals are NaN.
    """
    history, watches, alarms = bandit.history, dict(watches), []
    clocks, owners = history.clocks_for(counts), history.posterior_of(arms)
    assert clocks is not None
    is_unordered = clocks[1][0] - clocks[0][0] > 1
    # A simulated round has one row for each of several posteriors, and those go together.
    if history.runs > 1:
        batches = [np.arange(len(arms))[:, None]]
    else:
        batches = [(owners == own).nonzero()[0][None] for own in sorted(set(owners.tolist()))]
    masses, prospects = history.posterior_masses, np.full((len(arms), 3), np.nan)
    for places in batches:
        posteriors, first = owners[places[:, 0]].tolist(), owners.item(places.item(0))
        if (
            is_unordered
            and masses[first] < _KNOWN_FOR_A_BATCH * counts[places].sum() * bandit.model.density.dim
        ):
            watches.pop(first, None)
            continue
        own = [_current(bandit, entropy, watches.get(p), p, masses.item(p)) for p in posteriors]
        keys = arms[places] if "arm" in bandit.evaluator.row else None
        z = np.array([x.z for x in own])
        terms = _log_likelihoods(bandit, z, posteriors, rows, places)
        if is_unordered:
            steps = _totals(terms, counts[places[0]], keys, clocks)
        else:
            steps = Steps(
                next(terms)[1], counts[places], keys, clocks[0][places], clocks[1][places]
            )
            values = _values(bandit, z, posteriors, rows, places)
            log_weights = np.array([x.log_weights for x in own])
            prospects[places] = neglect.prospects(steps.terms, values, log_weights)
        found = detection.watched(own, steps, rule.odds)
        for posterior, its_rows, (watch, alarm) in zip(posteriors, places, found, strict=True):
            watches[posterior] = watch
            if alarm is not None:
                last = min(int(clocks[1][its_rows].searchsorted(alarm.noticed)), len(its_rows) - 1)
                alarms.append(Raised(alarm, posterior, arms.item(its_rows[last])))
    return watches, alarms, prospects


def _current(
    bandit: Bandit, entropy: int, watch: Watch | None, posterior: int, mass: float
) -> Watch:
    """The same watch, or a new one if its draws no longer stand for the posterior."""
    if watch is not None and not detection.needs_renewing(watch, mass):
        return watch
    evaluator, history, posteriors, _ = bandit
    rng = np.random.default_rng([entropy, 2**33 + posterior, history.total])
    draws = posteriors.draw(rng, history, np.array([posterior]), detection.DRAWS)[1][:, 0]
    centre = evaluator.centres[posterior % len(evaluator.centres)]
    return detection.renewed(rng, watch, draws, centre, mass, history.total)


def _log_likelihoods(
    bandit: Bandit, z: np.ndarray, posteriors: list[int], rows: Tree, places: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Those (posterior, row, point) of each one's rows at `places` and points `z`, in blocks."""
    evaluator = bandit.evaluator
    params = evaluator.params_of(np.array(posteriors)[:, None, None])
    for start in range(0, places.shape[1], _LONGEST_STRETCH):
        block = slice(start, start + _LONGEST_STRETCH)
        given = params, z[:, None], each(itemgetter(places[:, block, None]), rows)
        lanes = *places[:, block].shape, z.shape[1]
        yield block, evaluator.programs.log_likelihood.unguarded(lanes, *given)[0].astype(float)


def _values(
    bandit: Bandit, z: np.ndarray, posteriors: list[int], rows: Tree, places: np.ndarray
) -> np.ndarray:
    """The same for what each row's arm is worth in that row's context, in one block."""
    evaluator, requests = bandit.evaluator, as_request(rows)
    params = evaluator.params_of(np.array(posteriors)[:, None, None])
    given = params, z[:, None], each(itemgetter(places[..., None]), requests)
    return evaluator.programs.value.unguarded((*places.shape, z.shape[1]), *given)[0]


def _totals(
    blocks: Iterator[tuple[slice, np.ndarray]],
    counts: np.ndarray,
    keys: np.ndarray | None,
    clocks: tuple[np.ndarray, np.ndarray],
) -> Steps:
    """One watch's rows that have no order as one step, or one for each arm of a joint model."""
    kinds, places = np.unique(0 * counts if keys is None else keys[0], return_inverse=True)
    terms = np.zeros((len(kinds), detection.DRAWS + detection.RIVALS))
    for block, (found,) in blocks:
        np.add.at(terms, places[block], counts[block, None] * found)
    begins, ends = (x[None, : len(kinds)] for x in clocks)
    totals = np.bincount(places, counts)[None]
    return Steps(terms[None], totals, None if keys is None else kinds[None], begins, ends)


def is_confirmed(bandit: Bandit, watch: Watch, raised: Raised) -> bool:
    """A rival that suits the earlier rows too shows only that the prior misleads."""
    history, (alarm, posterior, arm) = bandit.history, raised
    assert history.buffers.clocks is not None
    places = history.places(posterior)
    places = places[history.buffers.clocks[1][places] <= alarm.since]
    places = places if alarm.key == EVERY_ARM else places[history.buffers.arms[places] == arm]
    z = watch.z[[alarm.rival, *range(_DRAWS_COMPARED)]]
    weights, totals = history.weights_at(places), np.zeros(len(z))
    given = z[None], [posterior], history.buffers.data, places[None]
    for block, (terms,) in _log_likelihoods(bandit, *given):
        totals += weights[block] @ np.fmax(terms, -1e30)
    return bool(totals[0] < np.median(totals[1:]))


def after_changes(
    bandit: Bandit, labels: Sequence[Label], alarms: list[Raised]
) -> tuple[Bandit, list[Change]]:
    """Without the rows from before each change, once the rows that showed it have been learnt."""
    history, n_arms = bandit.history, len(labels)
    assert history.buffers.clocks is not None
    arms, begins, ends = (
        x[: history.size] for x in (history.buffers.arms, *history.buffers.clocks)
    )
    factors, runs, changes = np.ones(history.size), history.run_of(arms), []
    for alarm, _, arm in alarms:
        is_doubted = (runs == arm // n_arms) & (ends <= alarm.since)
        factors[is_doubted] = _DOUBT ** min(_FEW_ARMS / n_arms, 1)
    for alarm, _, arm in alarms:
        run, of_all = arm // n_arms, history.joint and alarm.key == EVERY_ARM
        own = runs == run if of_all else arms == arm
        factors[own & (ends <= alarm.noticed) & (ends - begins == 1)] = _PICKED
        factors[own & (ends <= alarm.since)] = 0
        label = None if of_all else labels[arm % n_arms]
        changes.append(Change(label, alarm.since + 1, alarm.noticed, run))
    return fading.compacted(bandit, factors), changes


def warn(changes: Sequence[Change]) -> None:
    for change in changes:
        subject = "The rewards" if change.arm is None else f"Arm {change.arm!r}"
        warnings.warn(
            f"{subject} changed at about observation {change.observation:,}, as was plain by "
            f"observation {change.noticed:,}. The rows before the change have been forgotten.",
            ChangeWarning,
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
        )


def table(changes: tuple[Change, ...]) -> "pandas.DataFrame":
    import pandas

    found = pandas.DataFrame([x[:3] for x in changes], columns=Change._fields[:3], dtype=object)
    return found.astype({"observation": int, "noticed": int})
