"""The default sampler, and its twin that reads all rows."""

from dataclasses import dataclass, field
from functools import partial

import jax.numpy as jnp

from ppl_bandits._utils import _options
from ppl_bandits.data.history import MAX_OBSERVATIONS
from ppl_bandits.langevin.settings import Settings, first_batch_size
from ppl_bandits.samplers.capabilities import Capabilities
from ppl_bandits.samplers.pools.posteriors import Pools
from ppl_bandits.samplers.protocol import Gamma


@dataclass(frozen=True, kw_only=True)
class ULA(Settings):
    """A weighted pool of Langevin chains for each posterior, whose gradients read all rows.

    Parameters
    ----------
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    output_noise
        Leave the pool on the posterior, and add to each draw normal noise with the posterior's
        covariance divided by `gamma`, as the paper does.
    item_temperature
        In a catalogue, decisions draw each item's own effect with its variance times this. Below 1
        they explore less than Thompson sampling. Summaries and the posterior are unchanged.
    pool_size
        The number of chains for each posterior, at least 32. The default is 256, and fewer past
        128 parameters.
    max_gradients
        The most gradients that a chain may use in one move.
    plain, steps, step_size, precondition
        Take unadjusted Langevin steps instead, as described in docs/method.md.
    """

    gamma: Gamma = field(default=1.0, compare=False)
    output_noise: bool = False
    item_temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _options.positive("item_temperature", self.item_temperature)

    @property
    def _capabilities(self) -> Capabilities:
        return Capabilities(
            begin=partial(Pools.begin, self),
            is_traceable=False,
            most_observations=MAX_OBSERVATIONS,
            state_bytes=self._state_bytes,
            with_arms_added=Pools.with_arms_added,
            warm_up=Pools.warm_up,
        )

    def _first_batch(self, dim: int) -> int | None:
        return None

    @property
    def _allows_fixed_effort(self) -> bool:
        return False

    def _state_bytes(self, dim: int) -> int:
        """A pool's positions, weights and their running sum. Only large data add more."""
        return self.chains(dim) * (dim * jnp.result_type(float).itemsize + 16)


@dataclass(frozen=True, kw_only=True)
class SGLD(ULA):
    """The default sampler: a weighted pool of Langevin chains, with stochastic gradients.

    It keeps the warm start of Mazumdar et al. (2020), in a resample-move pool (Gilks and Berzuini
    2001). On large data its gradients read a batch of rows and a control variate. Each batch is
    audited against all rows, and grows until it passes.

    Parameters
    ----------
    batch_size
        The first size to try: by default 16 rows for each parameter, from 32 to 512.
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    output_noise
        Leave the pool on the posterior, and add normal noise to each draw with the posterior's
        covariance divided by `gamma`, as the paper does.
    item_temperature
        In a catalogue, decisions draw each item's own effect with its variance times this. Below 1
        they explore less than Thompson sampling. Summaries and the posterior are unchanged.
    pool_size
        The number of chains for each posterior, at least 32. The default is 256, and fewer past 128
        parameters.
    max_gradients
        The most gradients that a chain may use in one move.
    plain
        Take unadjusted Langevin steps instead of Metropolis-tested trajectories.
    steps, step_size
        The number and size of plain steps in a move.
    precondition
        Whether plain steps are whitened. If not, `step_size` is in the model's own units.

    Examples
    --------
    >>> sampler = pb.samplers.SGLD(pool_size=1024)
    >>> agent = pb.Agent(pb.families.Gaussian(), 2, sampler=sampler)
    """

    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            _options.whole_number("batch_size", self.batch_size, 2)

    def _first_batch(self, dim: int) -> int | None:
        return first_batch_size(self.batch_size, self.chains(dim), dim)

    @property
    def _allows_fixed_effort(self) -> bool:
        return not self.takes_plain_steps
