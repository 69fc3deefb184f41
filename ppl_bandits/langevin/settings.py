"""The options that every form of the Langevin sampler takes."""

from dataclasses import dataclass

from ppl_bandits._utils import _options
from ppl_bandits.errors import InputError

_POOL_SIZE, _SMALLEST_POOL = 256, 32
_DEFAULT_STEP_SIZE = 0.5


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a pool's chains are moved.

    Parameters
    ----------
    max_gradients
        The most gradients that a chain may use in one move.
    plain
        Take unadjusted Langevin steps instead of Metropolis-tested trajectories. Implied by
        `step_size` and by `precondition=False`.
    steps, step_size
        The number and size of plain steps in a move. Whitened steps default to a size of 0.5.
    precondition
        Whether plain steps are taken in whitened coordinates. If not, `step_size` is required.
    pool_size
        The number of chains for each posterior, at least 32. The default is 256, and fewer past
        128 parameters.
    """

    max_gradients: int = 4096
    plain: bool = False
    steps: int = 6
    step_size: float | None = None
    precondition: bool = True
    pool_size: int | None = None

    def __post_init__(self) -> None:
        _options.whole_number("max_gradients", self.max_gradients, 2)
        _options.whole_number("steps", self.steps)
        if self.pool_size is not None:
            _options.whole_number("pool_size", self.pool_size, _SMALLEST_POOL)
        if self.step_size is None:
            if not self.precondition:
                raise InputError("precondition=False needs a step_size, in the model's own units.")
        elif _options.positive("step_size", self.step_size) > 1 and self.precondition:
            raise InputError(f"A whitened step_size is at most 1, not {self.step_size}.")

    def chains(self, dim: int) -> int:
        """Find the size of the pool.

        Parameters
        ----------
        dim
            The number of parameters in a posterior.

        Returns
        -------
        int
            The number of chains.
        """
        if self.pool_size or 2 * dim <= _POOL_SIZE:
            return self.pool_size or _POOL_SIZE
        # No pool that is affordable could fit a dense mass matrix, so more chains buy little.
        return _POOL_SIZE // 2 if dim <= _POOL_SIZE else _SMALLEST_POOL

    @property
    def plain_step_size(self) -> float:
        """The size of a plain step."""
        return self.step_size or _DEFAULT_STEP_SIZE

    @property
    def takes_plain_steps(self) -> bool:
        """Whether the options ask for unadjusted steps."""
        return self.plain or self.step_size is not None


def first_batch_size(requested: int | None, chains: int, dim: int) -> int | None:
    """None if the chains are too few to fix a control variate, so that gradients read all rows."""
    if 2 * dim > chains:
        return None
    return min(max(16 * dim, 32), 512) if requested is None else requested
