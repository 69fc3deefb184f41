"""Finds a model's group effects: the sites whose scale is learnt, in either form.

A centred site has that scale in its prior. A non-centred one is multiplied by it on the way to the
likelihood, which its flow of data shows.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.model import sites
from ppl_bandits.model.target import Density, Target
from ppl_bandits.model.tracing.flow import REARRANGING, Flow, Node

_DATA = object()
_LOCATION_SCALE = (
    *(dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic, dist.SoftLaplace),
    dist.Gumbel,
)
_LINEAR = REARRANGING | {"gather", "dynamic_slice", "neg", "reduce_sum", "cumsum", "transpose"}


class Prior(NamedTuple):
    """An unconstrained site is about `loc + scale * noise`. Rows see `factor` times it."""

    loc: jax.Array
    scale: jax.Array
    factor: jax.Array


class _Effect(NamedTuple):
    loc: Node
    scale: Node
    factors: list[tuple[Node, Callable[[jax.Array], jax.Array]]]

    @property
    def nodes(self) -> list[Node]:
        return [self.loc, self.scale, *(node for node, _ in self.factors)]


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Each of `effects` comes after those that its prior depends on."""

    density: Density
    effects: dict[str, _Effect]
    flow: Flow

    @property
    def centred(self) -> list[str]:
        return [name for name, effect in self.effects.items() if effect.scale.reads]

    def prior(self, name: str, params: Tree, latents: sites.Latents) -> Prior:
        effect, given = self.effects[name], jax.tree.leaves((params, latents, self.density.blank()))
        loc, scale, *values = self.flow.computed(effect.nodes, given)
        factor = jnp.ones((), latents[name].dtype)
        for (_, aligned), value in zip(effect.factors, values, strict=True):
            factor = factor * aligned(value)
        return Prior(loc, scale, factor)


def hierarchy_of(target: Target) -> Hierarchy | None:
    """None if the model has no such effects."""
    canonical = jax.dtypes.canonicalize_dtype
    shapes = tuple(
        (k, jax.ShapeDtypeStruct(x.shape, canonical(x.dtype))) for k, x in target.params.items()
    )
    return _found(target.density, shapes, canonical(float))


@lru_cache(256)
def _found(density: Density, params: Any, precision: Any) -> Hierarchy | None:
    if len(density.latent_shapes) < 2:
        return None
    latents = {name: jax.ShapeDtypeStruct(x, precision) for name, x in density.latent_shapes}

    def traced(params: Tree, latents: sites.Latents, row: Tree) -> Tree:
        terms, trace = sites.log_terms(density.on_row(params, row), latents)
        found = {name: _location_and_scale(trace[name], x.shape) for name, x in latents.items()}
        observed = [
            x for name, x in terms.items() if name not in latents and not name.endswith("_log_det")
        ]
        return observed, found

    jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)(dict(params), latents, density.row)
    labels = [None] * len(params) + sorted(latents) + [_DATA] * len(density.row_leaves)
    flow = Flow.of(jaxpr, labels, inlined=("jit", "remat2"))
    likelihood, priors = jax.tree.unflatten(jax.tree.structure(shapes), flow.results)
    users = defaultdict(list)
    for node in flow.behind(likelihood):
        # Comparisons are NumPyro's validation.
        for given in set(node.inputs) if node.aval.dtype != bool else ():
            users[given].append(node)

    arguments, effects = dict(zip(labels, flow.arguments, strict=True)), {}  # type: ignore[var-annotated]
    # Of two sites that multiply each other, the larger is the effect.
    for name in sorted(latents, key=lambda name: -latents[name].size):
        if priors[name] is not None:
            effect = _Effect(*priors[name], _factors(name, arguments[name], users))  # type: ignore[call-arg]
            if effect.scale.reads or effect.factors:
                effects = _in_order(effects | {name: effect}) or effects
    return Hierarchy(density, effects, flow) if effects else None


def _in_order(effects: dict[str, _Effect]) -> dict[str, _Effect] | None:
    parents = {k: sorted({x for node in v.nodes for x in node.reads}) for k, v in effects.items()}
    try:
        return {k: effects[k] for k in TopologicalSorter(parents).static_order() if k in effects}
    except CycleError:
        return None


def _location_and_scale(site: sites.Site, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
    """Of the unconstrained site. They need only be near, since they shape proposals alone."""
    prior = site["fn"]
    while isinstance(prior, (dist.ExpandedDistribution, dist.Independent)):
        prior = prior.base_dist
    if site.get("_control_flow_done"):
        return None
    if isinstance(prior, (*_LOCATION_SCALE, dist.LogNormal)):
        found = prior.loc, prior.scale
    elif isinstance(prior, (dist.MultivariateNormal, dist.MultivariateStudentT)):
        found = prior.loc, jnp.linalg.norm(prior.scale_tril, axis=-1)
    elif isinstance(prior, dist.ZeroSumNormal) and not jnp.ndim(prior.scale):
        found = 0, prior.scale
    elif isinstance(prior, dist.Beta):
        a, b = prior.concentration1, prior.concentration0
        found = jnp.log(a / b), jnp.sqrt(1 / a + 1 / b)
    elif isinstance(prior, dist.Gamma):
        found = jnp.log(prior.concentration / prior.rate), prior.concentration**-0.5
    else:
        return None
    loc, scale = (jnp.broadcast_to(jnp.asarray(x, float), shape) for x in found)
    return loc, scale


def _factors(name: str, node: Node, users: dict[Node, list[Node]]) -> list[Any]:
    """What a site is multiplied by while it passes through linear operations alone."""
    shape, found, is_whole = node.aval.shape, [], True
    while len(users[node]) == 1:
        before, node = node, users[node][0]
        if node.operation not in ("mul", "dot_general") and not (
            node.operation == "div" and node.inputs[0] is before
        ):
            if node.operation not in _LINEAR or node.inputs[0] is not before:
                break
            is_whole &= node.operation in REARRANGING and node.aval.size == before.aval.size
            continue
        side = node.inputs.index(before)
        other = node.inputs[1 - side]
        is_whole &= node.aval.size == before.aval.size
        if name in other.reads or (_DATA in other.reads and len(other.reads) > 1):
            break
        if not other.reads or _DATA in other.reads:
            continue
        if node.operation == "dot_general":
            (axes, _), sizes = node.options["dimension_numbers"], other.aval.shape
            if not (is_whole and len(axes[side]) == 1 and sizes == (sizes[0],) * 2):
                break
            # A Cholesky factor, whose diagonal holds the conditional scales.
            found.append((other, partial(_diagonal, axes[side][0], before.aval.shape, shape)))
            is_whole = False
        elif is_whole or other.aval.size == 1:
            found.append((other, partial(_spread, node.operation, node.aval.shape, shape)))
        elif other.aval.size == other.aval.shape[-1] and other.aval.shape[-1:] == shape[-1:]:
            found.append((other, partial(_spread, node.operation, None, shape)))
    return found


def _spread(operation: str, among: Any, shape: tuple[int, ...], value: jax.Array) -> jax.Array:
    value = 1 / value if operation == "div" else value
    if among is None or value.size == 1:
        return value.reshape(-1 if shape else ())
    return jnp.broadcast_to(value, among).reshape(shape)


def _diagonal(axis: int, among: Any, shape: tuple[int, ...], matrix: jax.Array) -> jax.Array:
    along = jnp.expand_dims(jnp.diagonal(matrix), np.delete(range(len(among)), axis).tolist())
    return jnp.broadcast_to(along, among).reshape(shape)
