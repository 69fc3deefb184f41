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
from ppl_bandits._utils._compile import in_full_precision
from ppl_bandits._utils._numerics import Tree, firm_types
from ppl_bandits.errors import FLOAT64_ADVICE, InputError, SamplerWarning
from ppl_bandits.kernels import tiles, tuning
from ppl_bandits.kernels.single_chain import Chain
from ppl_bandits.kernels.tuning import Tuning
from ppl_bandits.langevin import problems
from ppl_bandits.langevin.settings import Settings, first_batch_size
from ppl_bandits.model import ordinary
from ppl_bandits.model.discrete import SummedOut
from ppl_bandits.model.target import Target

type Args = tuple[Any, ...]
type Kwargs = dict[str, Any] | None

# A new chain's fingerprint says where it starts. That of any data is odd.
_AS_GIVEN, _FROM_THE_POOL = 0, 2
# A run may still be fetching its tuning when the next one makes another.
_TUNINGS_KEPT = 4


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
        self._tunings: dict[int, Tuning] = {}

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
        target, data = self._posterior(model_args, model_kwargs)
        self._tuned(_fingerprint((model_args, model_kwargs)), target, data)
        density, begins = target.density, _FROM_THE_POOL if init_params is None else _AS_GIVEN

        def one_chain(key: jax.Array, given: dict[str, jax.Array] | None) -> LangevinState:
            z = jnp.zeros(target.dim) if given is None else density.flatten(given).astype(float)
            zero, count = jnp.zeros(()), jnp.int32(0)
            start = count, density.unflatten(z), zero, zero, count, jnp.array(False), key
            return firm_types(LangevinState(*start, self._blank(target), jnp.uint32(begins), count))

        return jax.jit(_over_chains(one_chain, rng_key))(rng_key, init_params)

    def _blank(self, target: Target) -> Tuning:
        return tuning.blank(target, self._settings, self._batch_size(target.dim))

    def _tuned(self, fingerprint: Any, target: Target, data: Tree) -> Tuning:
        """The warm-up for these data, which is made on the host the first time."""
        if isinstance(fingerprint, jax.core.Tracer):
            raise InputError(
                f"{type(self).__name__} warms up on the host, so it needs the model's arguments as "
                "numbers. Call MCMC.run outside jit and vmap, and set jit_model_args=True to reuse "
                "its compiled code for other data."
            )
        if (found := self._tunings.get(int(fingerprint))) is None:
            # Parallel chains call this while tracing.
            with jax.core.eval_context():
                found = tuning.tuned(target, data, self._settings, self._batch_size(target.dim))
            earlier = list(self._tunings.items())[1 - _TUNINGS_KEPT :]
            self._tunings = dict([*earlier, (int(fingerprint), found)])
        return found

    def _fetched(self, fingerprint: jax.Array, state: LangevinState, blank: Tuning) -> Tuning:
        """For traced data: the chains' own tuning, or the one that `init` has just made."""

        def fetch(fingerprint: Any) -> Tuning:
            if (found := self._tunings.get(int(np.asarray(fingerprint)))) is None:
                raise InputError(
                    "The kernel has not been tuned to these data. Call its init first."
                )
            return tuning.in_shapes_of(blank, found)

        is_one = numpyro.util.is_prng_key(state.rng_key)
        kept = jax.tree.map(itemgetter(() if is_one else 0), state.adapt_state)
        is_new = jnp.any(state.fingerprint != fingerprint) | (kept.trajectories == 0)
        called = partial(jax.pure_callback, fetch, blank, fingerprint, vmap_method="sequential")
        return jax.lax.cond(is_new, called, lambda: kept)

    @in_full_precision
    def sample(self, state: LangevinState, model_args: Args, model_kwargs: Kwargs) -> LangevinState:
        """Take one transition. See `numpyro.infer.mcmc.MCMCKernel`."""
        target, data = self._posterior(model_args, model_kwargs)
        fingerprint = _fingerprint((model_args, model_kwargs))
        if isinstance(fingerprint, jax.core.Tracer):
            own = kept = self._fetched(fingerprint, state, self._blank(target))
            rows = tiles.traced(target.density, own.rows, data)
        else:
            # It is a constant of the compiled loop, and so stays out of the state.
            own, kept = self._tuned(fingerprint, target, data), None
            rows = tiles.known(target.density, own.rows, data)
            own = jax.tree.map(jnp.asarray, own)
        step = partial(_step, Chain(own, target, rows, self._settings), fingerprint, kept)
        moved = _over_chains(step, state.rng_key)(state)
        news = jnp.bitwise_or.reduce(jnp.ravel(moved.problems & ~state.problems))
        jax.lax.cond(news != 0, lambda: jax.debug.callback(_warn, news), lambda: None)
        return moved

    def postprocess_fn(self, model_args: Args, model_kwargs: Kwargs) -> Callable[..., Any]:
        """A function from draws to the model's own sites. See `numpyro.infer.mcmc.MCMCKernel`."""
        call = self._posterior(model_args, model_kwargs)[0].density.call
        model = SummedOut(self.model) if isinstance(call, SummedOut) else self.model
        given = model, model_args, model_kwargs or {}
        # NumPyro also calls it once by itself, which would compile each operation of the model.
        return jax.jit(partial(constrain_fn, *given, return_deterministic=True))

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


def _step(
    chain: Chain, fingerprint: Any, kept: Tuning | None, state: LangevinState
) -> LangevinState:
    density, (key, own_key) = chain.target.density, jax.random.split(state.rng_key)
    changed, placed = state.fingerprint != fingerprint, state.fingerprint != _FROM_THE_POOL
    z, energy, done = chain.draw(own_key, density.flatten(state.z), changed, placed)
    diverged = done.diverged[0, 0]
    found = chain.tuning.problems | problems.pack(
        {"diverging": diverged | ~jnp.isfinite(done.chains.at.sum())}
    )
    if kept is None:
        # What the state holds may be of other data by now.
        kept = state.adapt_state._replace(trajectories=jnp.int32(0))
    return LangevinState(
        i=state.i + 1,
        z=density.unflatten(z),
        potential_energy=energy,
        accept_prob=done.accept_prob[0, 0],
        num_steps=done.gradients,
        diverging=diverged,
        rng_key=key,
        adapt_state=kept,
        fingerprint=jnp.uint32(fingerprint),
        problems=jnp.int32(jnp.where(changed, found, state.problems | found)),
    )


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
            message += f" Or use float64. {FLOAT64_ADVICE}" * (bit == problems.BITS["unresolved"])
            warnings.warn(f"Langevin kernel: {message}", SamplerWarning, stacklevel=1)
