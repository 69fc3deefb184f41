"""The arms' values averaged over many contexts, as for a whole audience."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._compile import compiled
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, limits, looking, programs
from ppl_bandits.agent.core import Core, value_faults
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.streams import Stream
from ppl_bandits.model.target import Target

_SAMPLE = 2048


@compiled
def _weighted(
    core: Core, targets: Target, z: jax.Array, contexts: Tree, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For each draw and arm, the weighted sum of its values, and the weight of its wins."""

    def one(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = jax.vmap(partial(core.values, targets, z))({"context": contexts})
        wins = values == values.max(axis=1, keepdims=True)
        return weights @ values, weights @ (wins / jnp.maximum(wins.sum(axis=1, keepdims=True), 1))

    return jax.lax.map(one, z)


def averaged_draws(
    now: Experiment, stream: Stream, contexts: Tree, counts: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draws of each arm's average value, and the share of contexts that Thompson sampling gives it.

    Many contexts are stood in for by a sample. Its error could outweigh a narrow posterior, so it
    only measures how draws differ from the last, whose average is over all the contexts.
    """
    limits.check_draws(size, len(now.setup.arms))
    bandit, weights = now.running, counts / counts.sum()
    sampled = len(counts) > _SAMPLE
    rng = np.random.default_rng(stream.take())
    chosen = rng.choice(len(counts), _SAMPLE, p=weights) if sampled else slice(None)
    sample = jax.tree.map(itemgetter(chosen), contexts)
    sample_weights = np.full(_SAMPLE, 1 / _SAMPLE) if sampled else weights
    weighted = partial(_weighted, bandit.core, bandit.targets)

    request = {"context": jax.tree.map(itemgetter(0), sample)}
    blocks, faults = [], np.zeros(len(now.setup.arms), np.int32)
    for _ in range(0, size, programs.DRAW_BLOCK):
        bandit, drawn = looking.moved_by_draws(bandit, stream, request, programs.DRAW_BLOCK)
        blocks.append(jax.device_get(weighted(drawn.z, sample, sample_weights)))
        faults |= np.bitwise_or.reduce(drawn.faults)
    values, wins = (np.concatenate(part, dtype=float)[-size:] for part in zip(*blocks, strict=True))
    if sampled:
        whole = np.zeros(values.shape[1])
        for start in range(0, len(counts), _SAMPLE):
            rows = np.arange(start, start + _SAMPLE)
            block = jax.tree.map(lambda x, i=rows: x.take(i, axis=0, mode="clip"), contexts)
            own = weights.take(rows, mode="clip") * (rows < len(counts))
            whole += np.asarray(weighted(drawn.z[-1:], block, own)[0][0])
        values += whole - values[-1]
    health.report(faults | np.asarray(value_faults(values.sum(axis=0))), now.setup.arms)
    return values, wins.mean(axis=0)
