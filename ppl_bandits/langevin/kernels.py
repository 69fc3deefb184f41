"""The Langevin sampler as NumPyro MCMC kernels."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import constrain_fn

from ppl_bandits._utils import _options
from ppl_bandits._utils._arrays import changed_if, typed_like
from ppl_bandits._utils._compile import in_full_precision
from ppl_bandits._utils._numerics import firm_types, when
from ppl_bandits.data.rows import Rows, rows_of
from ppl_bandits.errors import SamplerWarning
from ppl_bandits.langevin import problems, single_chain
from ppl_bandits.langevin.energy import ENERGY
from ppl_bandits.langevin.settings import Settings, first_batch_size
from ppl_bandits.langevin.single_chain import Tuning
from ppl_bandits.model import ordinary
from ppl_bandits.model.discrete import SummedOut
from ppl_bandits.model.target import Target

type Args = tuple[Any, ...]
type Kwargs = dict[str, Any] | None

# A new chain's fingerprint says where it starts. That of any data is odd.
_AS_GIVEN, _FROM_THE_POOL = 0, 2


class LangevinState(NamedTuple):
    """The state of `SGLD` and `ULA`. Any field up to `diverging` can be an extra field.

    Attributes
    ----------
    i
        The number of draws made.
    z
        The unconstrained position, by site.
    potential_energy
        At `z`. `SGLD` estimates it from its batch.
    accept_prob, num_steps
        The latest draw's mean acceptance probability, and its number of gradients.
    diverging
        Whether a trajectory of the latest draw diverged.
    """

    i: jax.Array
    z: dict[str, jax.Array]
    potential_energy: jax.Array
    accept_prob: jax.Array
    num_steps: jax.Array
    diverging: jax.Array
    rng_key: jax.Array
    adapt_state: Tuning
    fingerprint: jax.Array
    problems: jax.Array


class ULA(MCMCKernel):
    """Preconditioned Langevin trajectories on all the data, for use like `NUTS(model)`.

    Whenever its data are new, the kernel tempers a pool of chains from the prior to the posterior.
    That sets its mass matrix, its step size and each chain's start. So a small `num_warmup` is
    enough, and `post_warmup_state` may be reused after the data have changed.

    Parameters
    ----------
    model
        A NumPyro model whose latents are continuous, or marked for enumeration.
    **settings
        `max_gradients`, `plain`, `steps`, `step_size`, `precondition` and `pool_size`, as in
        `pb.samplers.SGLD`. A `step_size` gives the textbook unadjusted algorithm.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: Callable[..., Any], **settings: Any) -> None:
        self.model = model
        self._settings = Settings(**settings)
        self._split = ordinary.Split()
        self._warm: Any = None

    def _batch_size(self, dim: int) -> int | None:
        return None

    def _posterior(self, args: Args, kwargs: Kwargs) -> tuple[Target, Any]:
        return ordinary.posterior(self.model, ordinary.bind(self.model, args, kwargs), self._split)

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: dict[str, jax.Array] | None = None,
        model_args: Args = (),
        model_kwargs: Kwargs = None,
    ) -> LangevinState:
        """Adapt to the data, and start the chains. See `numpyro.infer.mcmc.MCMCKernel`."""
        target, _ = self._posterior(model_args, model_kwargs)
        density = target.density
        begins = _FROM_THE_POOL if init_params is None else _AS_GIVEN

        def one_chain(key: jax.Array, given: dict[str, jax.Array] | None) -> LangevinState:
            z = target.prior_centre() if given is None else density.flatten(given)
            tuning = single_chain.untuned(target, self._settings, self._batch_size(target.dim))
            zero, count = jnp.zeros(()), jnp.int32(0)
            start = (count, density.unflatten(z.astype(float)), zero, zero, count, jnp.array(False))
            return firm_types(LangevinState(*start, key, tuning, jnp.uint32(begins), count))

        return jax.jit(_over_chains(one_chain, rng_key))(rng_key, init_params)

    @in_full_precision
    def sample(self, state: LangevinState, model_args: Args, model_kwargs: Kwargs) -> LangevinState:
        """Take one transition. See `numpyro.infer.mcmc.MCMCKernel`."""
        target, data = self._posterior(model_args, model_kwargs)
        fingerprint = _fingerprint((model_args, model_kwargs))
        options = self._settings, self._batch_size(target.dim)
        if isinstance(fingerprint, np.generic):
            # Data that are known while tracing get a live agent's warm-up, which compiles little.
            if self._warm is None or self._warm[0] != fingerprint:
                with jax.core.eval_context():
                    self._warm = fingerprint, *single_chain.tuned_on_host(target, data, *options)
            _, tuning, rows = self._warm
        else:
            rows, is_one = rows_of(data), numpyro.util.is_prng_key(state.rng_key)
            tuning = jax.tree.map(itemgetter(() if is_one else 0), state.adapt_state)
            is_new = jnp.any(state.fingerprint != fingerprint) | (tuning.trajectories == 0)
            tuning = changed_if(
                is_new, lambda _: single_chain.tuned(*options, target, rows), tuning
            )
        step = partial(self._step, target, rows, fingerprint, tuning)
        moved = _over_chains(step, state.rng_key)(state)
        news = jnp.bitwise_or.reduce(jnp.ravel(moved.problems & ~state.problems))
        jax.lax.cond(news != 0, lambda: jax.debug.callback(_warn, news), lambda: None)
        return moved

    def _step(
        self, target: Target, rows: Rows, fingerprint: Any, tuning: Tuning, state: LangevinState
    ) -> LangevinState:
        key, start_key, draw_key = jax.random.split(state.rng_key, 3)
        changed, placed = state.fingerprint != fingerprint, state.fingerprint != _FROM_THE_POOL
        # A warm-up on the host is a constant of the compiled loop, and so stays out of its state.
        is_constant = isinstance(fingerprint, np.generic)
        kept = state.adapt_state if is_constant else typed_like(state.adapt_state, tuning)
        tuning = jax.tree.map(jnp.asarray, tuning) if is_constant else kept
        restart = partial(single_chain.started, start_key, tuning, target, rows, placed)
        z = when(changed, restart, target.density.flatten(state.z))
        done = single_chain.draw(draw_key, tuning, target, rows, z, self._settings)
        (z,), (at,) = done.chains
        diverging = done.diverged[0] | ~jnp.isfinite(at.sum())
        found = tuning.problems | problems.pack({"diverging": diverging})
        return LangevinState(
            i=state.i + 1,
            z=target.density.unflatten(z),
            potential_energy=at[ENERGY],
            accept_prob=done.accept_prob[0],
            num_steps=jnp.int32(done.gradients),
            diverging=done.diverged[0],
            rng_key=key,
            adapt_state=kept,
            fingerprint=jnp.uint32(fingerprint),
            problems=jnp.int32(jnp.where(changed, found, state.problems | found)),
        )

    def postprocess_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[..., Any]:
        """A function from draws to the model's own sites. See `numpyro.infer.mcmc.MCMCKernel`."""
        call = self._posterior(model_args, model_kwargs)[0].density.call
        model = SummedOut(self.model) if isinstance(call, SummedOut) else self.model
        given = model, model_args, model_kwargs or {}
        return partial(constrain_fn, *given, return_deterministic=True)

    def get_diagnostics_str(self, state: LangevinState) -> str:
        """The text beside the progress bar. See `numpyro.infer.mcmc.MCMCKernel`."""
        return f"{state.num_steps} gradients. acc. prob={state.accept_prob:.2f}"


class SGLD(ULA):
    """`ULA` on a batch of rows and a control variate, so that a draw's cost ignores the data size.

    Parameters
    ----------
    model
        A NumPyro model whose latents are continuous, or marked for enumeration.
    rows
        The names of the arguments that hold one entry a row. By default they are found by probing
        the model. If it has none that can be split, all the data are used.
    batch_size
        The first size to try: by default 16 rows for each parameter, from 32 to 512.
    **settings
        As for `ULA`.

    Examples
    --------
    >>> import jax
    >>> def mean_of(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 9))), obs=y)
    >>> mcmc = numpyro.infer.MCMC(pb.SGLD(mean_of), num_warmup=10, num_samples=200)
    >>> mcmc.run(jax.random.key(0), np.linspace(2, 4, 5000))
    >>> round(float(mcmc.get_samples()["mean"].mean()), 1)
    3.0
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        rows: str | Sequence[str] | None = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, **settings)
        self._names = (rows,) if isinstance(rows, str) else rows
        self._requested_size = batch_size
        if batch_size is not None:
            _options.whole_number("batch_size", batch_size, 2)

    @property
    def rows(self) -> tuple[str, ...]:
        """The arguments that the latest run split into rows."""
        return self._split.rows

    def _batch_size(self, dim: int) -> int | None:
        chains = self._settings.chains(dim)
        return first_batch_size(self._requested_size, chains, dim) if self.rows else None

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: dict[str, jax.Array] | None = None,
        model_args: Args = (),
        model_kwargs: Kwargs = None,
    ) -> LangevinState:
        """Find the rows, and start as `ULA` does. See `numpyro.infer.mcmc.MCMCKernel`."""
        bound = ordinary.bind(self.model, model_args, model_kwargs)
        # Parallel chains call this while tracing, but the probe needs numbers.
        with jax.core.eval_context():
            self._split = ordinary.find_split(self.model, bound, self._names)
        return super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)


def _over_chains[F: Callable[..., Any]](function: F, key: jax.Array) -> F:
    """Vectorized chains arrive as a batch of keys, and are the kernel's to map over."""
    return function if numpyro.util.is_prng_key(key) else jax.vmap(function)


def _fingerprint(arguments: Any) -> Any:
    """A checksum of the model's arguments, always odd, by which a warm state notices new data."""
    total: Any = np.zeros(1, np.uint32)
    for leaf in jax.tree.leaves(arguments):
        if hasattr(leaf, "to_numpy"):
            leaf = leaf.to_numpy()  # A long column's repr leaves out its middle.
        if not (ordinary.is_array(leaf) or isinstance(leaf, int | float)):
            leaf = np.frombuffer(repr(leaf).encode(), np.uint8)
        # Known arrays are summed once, while tracing, instead of at every draw.
        xp = jnp if isinstance(leaf, jax.core.Tracer) else np
        words = xp.asarray(leaf, jnp.result_type(float)).ravel().view(np.uint32)
        words = (words ^ (words >> 15)) * np.uint32(0x2C1B3C6D) + xp.arange(len(words), dtype="u4")
        words = (words ^ (words >> 13)) * np.uint32(0x297A2D39)
        total = total * np.uint32(31) + (words ^ (words >> 16)).sum(dtype="u4") + len(words)
    return total[0] | 1


def _warn(bits: jax.Array) -> None:
    for bit, message in problems.by_bit("Tighter priors or a larger max_gradients may help."):
        if int(bits) & bit:
            warnings.warn(f"Langevin kernel: {message}", SamplerWarning, stacklevel=1)
