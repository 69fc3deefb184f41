"""Any single-chain NumPyro kernel as a warm-started sampler."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer.mcmc import MCMCKernel

from ppl_bandits._utils import _options
from ppl_bandits._utils._numerics import select, spacing
from ppl_bandits.data.rows import Rows
from ppl_bandits.errors import InputTypeError
from ppl_bandits.langevin.problems import MAX_GRAININESS
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.capabilities import Capabilities
from ppl_bandits.samplers.protocol import Gamma, Info

# New rows are a surprise if their log likelihood changes by this much over a typical move.
_SURPRISING_PULL = 3.0


class _State(NamedTuple):
    inner: Any
    stride: jax.Array
    warmup_left: jax.Array
    adapted_at: jax.Array


@dataclass(init=False, unsafe_hash=True)
class Kernel:
    """Runs a NumPyro kernel on all rows, carrying on from where it stopped.

    After new rows the kernel's `refresh` renews what it has cached. It is re-initialised at its
    position and warmed up again when the data have grown or shrunk by half or are a surprise,
    and after every update if it has no `refresh`.

    Parameters
    ----------
    kernel
        The class, such as `numpyro.infer.BarkerMH`.
    steps
        Transitions for each draw: by default 4 for Hamiltonian kernels and 32 for others.
    warmup
        Transitions for each adaptation.
    gamma
        Draw from the posterior raised to this power: a number, or one for each arm.
    **options
        Passed to the kernel's constructor.
    """

    kernel: type[MCMCKernel]
    steps: int
    warmup: int
    options: tuple[tuple[str, Any], ...]

    _capabilities: ClassVar = Capabilities(rereads_rows=True, effort_is_uneven=True)

    def __init__(
        self,
        kernel: type,
        *,
        steps: int | None = None,
        warmup: int = 300,
        gamma: Gamma = 1.0,
        **options: Any,
    ) -> None:
        if not (isinstance(kernel, type) and issubclass(kernel, MCMCKernel)):
            raise InputTypeError(
                f"Kernel takes a NumPyro kernel class, such as NUTS, not {kernel!r}."
            )
        if steps is None:
            steps = 4 if issubclass(kernel, numpyro.infer.HMC) else 32
        self.kernel, self.gamma, self.options = kernel, gamma, tuple(options.items())
        self.steps = _options.whole_number("steps", steps)
        self.warmup = _options.whole_number("warmup", warmup, 0)

    def _start(
        self, key: jax.Array, z: jax.Array, target: Target, rows: Rows | None
    ) -> tuple[Any, Any]:
        """A kernel on these rows and its initial state. Kernels work only after their `init`."""

        def energy(latents: dict[str, jax.Array]) -> jax.Array:
            return potential.total_energy(latents["z"], target, rows)

        def model() -> None:
            flat = dist.Normal().expand(z.shape).to_event(1).mask(False)
            numpyro.factor("energy", -energy({"z": numpyro.sample("z", flat)}))

        if "potential_fn" in inspect.signature(self.kernel).parameters:
            kernel = self.kernel(potential_fn=energy, **dict(self.options))
        else:
            kernel = self.kernel(model, **dict(self.options))
        if kernel.is_ensemble_kernel:
            raise InputTypeError(
                f"{self.kernel.__name__} needs many chains, and a sampler has one."
            )
        state = kernel.init(key, self.warmup, {"z": z}, model_args=(), model_kwargs={})
        return kernel, state

    def init(self, key: jax.Array, target: Target) -> _State:
        """A chain in the middle of the prior. See `pb.Sampler`."""
        z = target.prior_centre()
        _, inner = self._start(key, z, target, None)
        return _State(inner, jnp.ones_like(z), jnp.int32(self.warmup), jnp.int32(0))

    def observe(
        self, key: jax.Array, state: _State, target: Target, rows: Rows, new: Rows
    ) -> _State:
        """The chain, refreshed or due for a warm-up. See `pb.Sampler`."""
        z = state.inner.z["z"]
        kernel, inner = self._start(key, z, target, rows)
        restarted = _State(inner, state.stride, jnp.int32(self.warmup), rows.total)
        if self.kernel.refresh is MCMCKernel.refresh:
            return restarted
        added = potential.likelihood_of(target, new, 16)
        pull = added(lambda energy: jax.grad(energy)(z)) * state.stride
        grown = abs(rows.total - state.adapted_at) > state.adapted_at // 2
        refreshed = state._replace(inner=kernel.refresh(state.inner, (), {}))
        return select(grown | ~(jnp.abs(pull).max() < _SURPRISING_PULL), restarted, refreshed)

    def draw(
        self, key: jax.Array, state: _State, target: Target, rows: Rows
    ) -> tuple[_State, jax.Array, Info]:
        """The chain's position after any warm-up and `steps` transitions. See `pb.Sampler`."""
        kernel, _ = self._start(key, state.inner.z["z"], target, rows)

        def step(i: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            inner, stride, diverging = carry
            moved = kernel.sample(inner, (), {})
            # A long average, since any chain stands still now and then.
            stride += 0.05 * (jnp.abs(moved.z["z"] - inner.z["z"]) - stride)
            return moved, stride, diverging | ((i >= 0) & getattr(moved, "diverging", False))

        start = (state.inner._replace(rng_key=key), state.stride, False)
        inner, stride, diverging = jax.lax.fori_loop(
            -state.warmup_left, jnp.int32(self.steps), step, start
        )
        z = inner.z["z"]
        info = {
            "diverging": diverging,
            "unresolved": jnp.any(spacing(z) > MAX_GRAININESS * stride),
            "slow_mixing": jnp.any(spacing(z) > 10 * stride),
        }
        return _State(inner, stride, jnp.int32(0), state.adapted_at), z, info


class NUTS(Kernel):
    """NumPyro's No-U-Turn Sampler (Hoffman and Gelman 2014), which carries on between rounds.

    Parameters
    ----------
    **options
        As for `Kernel`: `steps`, `warmup`, `gamma`, and those of `numpyro.infer.NUTS`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(numpyro.infer.NUTS, **options)


def is_nuts(sampler: Any) -> bool:
    return isinstance(sampler, Kernel) and issubclass(sampler.kernel, numpyro.infer.NUTS)
