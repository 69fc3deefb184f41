"""An environment whose rewards come from a NumPyro model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import unconstrain_fn

from ppl_bandits._utils import _options
from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._labels import by_label, split
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._precision import MAY_WIDEN, as_a_whole, computed, is_float64
from ppl_bandits._utils._streams import as_key
from ppl_bandits.agent.setup import configure
from ppl_bandits.data import arrays
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.data.categories import read as read_categories
from ppl_bandits.envs.protocol import Round
from ppl_bandits.errors import InputError, ModelError
from ppl_bandits.model import contract, discrete
from ppl_bandits.model.bound import BoundModel
from ppl_bandits.model.sites import HANDLERS
from ppl_bandits.model.target import Target

type Source = Callable[[jax.Array], Tree]

_ONLY_OBSERVED = (
    "FromModel can draw only outcomes that a site observes directly, as in obs=reward. "
    "For a factor or a transformed outcome, write an Environment."
)


class FromModel:
    """Rewards drawn from a model at its true parameters. An arm's true mean is its value.

    Parameters
    ----------
    model, arms, arm_params, example, categories
        As for `pb.Agent`. Each outcome must be observed directly, as in `obs=reward`. The contexts
        hold a category's integer codes, and not its text.
    params
        The true value of every latent site: with an entry for each arm, unless the model is joint.
        By default each run draws its own from the prior.
    context, arm_context
        A function from a random key to one round's value, or rows of values to draw from.
        One round's `arm_context` has an entry for each arm.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        arms: int | Iterable[Label],
        *,
        params: Mapping[str, Any] | None = None,
        context: Any = None,
        arm_context: Any = None,
        arm_params: Mapping[str, Any] | None = None,
        example: Mapping[str, Any] | None = None,
        categories: Mapping[str, Any] | None = None,
    ) -> None:
        levels = read_categories(categories)
        setup = configure(model, Arms(arms), arm_params, "sgld", "thompson", categories=levels)
        example = {k: x for k, x in (example or {}).items() if k == "reward" or not levels}
        sources = {"context": context, "arm_context": arm_context}
        self._sources = {k: _as_source(k, v) for k, v in sources.items() if v is not None}
        shown = dict.fromkeys(sources) | {k: _one_value(x) for k, x in self._sources.items()}
        seen = arrays.first_rows(arrays.gather(setup.model, **shown), len(setup.arms))
        seen = arrays.read_example(setup.model, example) | seen
        # A world follows the precision of whoever plays in it.
        evaluator = as_a_whole(bool(MAY_WIDEN.get()), setup.describe, seen)
        wide = computed(True, lambda: evaluator.in_float64)
        self._by_precision = [(x.model, x.targets) for x in (evaluator, wide)]
        self._names = setup.arms.labels
        self._refuse_factors(prior_is_drawn=params is None)
        self._truth = None if params is None else self._checked_truth(params, setup.arms)

    @property
    def _model(self) -> BoundModel:
        return self._by_precision[is_float64()][0]

    @property
    def _host_targets(self) -> Target:
        return self._by_precision[is_float64()][1]

    @property
    def _targets(self) -> Target:
        return jax.tree.map(jnp.asarray, self._host_targets)

    def _refuse_factors(self, prior_is_drawn: bool) -> None:
        """Drawing from the sites' distributions would silently ignore a factor."""
        density = self._model.density

        def check(params: Tree, z: jax.Array) -> None:
            run = density.on_row(params, density.placeholder())
            given = Target(density, params, z[0]).constrain(z)
            for name, site in _trace(handlers.substitute(run, given)).items():
                is_factor = site["type"] == "sample" and site["is_observed"]
                if name in density.likelihood_sites:
                    if site["infer"].get("is_auxiliary") and name != discrete.FACTOR:
                        raise ModelError(f"{name!r} is a factor on the data. {_ONLY_OBSERVED}")
                elif is_factor and prior_is_drawn:
                    raise ModelError(
                        f"The prior has a factor, {name!r}, so the true parameters cannot be "
                        "drawn from it. Give them as params."
                    )

        first = jax.tree.map(itemgetter(0), self._host_targets.params)
        jax.eval_shape(check, first, np.zeros(density.dim))

    def _request(self, key: jax.Array) -> dict[str, Tree]:
        keys = jax.random.split(key, len(self._sources))
        return {name: draw(keys[i]) for i, (name, draw) in enumerate(self._sources.items())}

    def _checked_truth(self, params: Mapping[str, Any], arms: Arms) -> Tree:
        bound, density = self._model, self._model.density
        first = jax.tree.map(itemgetter(0), self._host_targets)
        expected = jax.eval_shape(Target.constrain, first, np.zeros(density.dim))
        leading = () if bound.joint else (len(arms),)
        shapes = {name: leading + site.shape for name, site in expected.items()}
        params = {
            name: split(x).entries
            if bound.joint and set(split(x).labels or ()) != set(arms.labels)
            else by_label(f"params[{name!r}]", x, arms.labels)
            for name, x in params.items()
        }
        truth = {name: _options.finite(f"params[{name!r}]", x) for name, x in params.items()}
        if {name: x.shape for name, x in truth.items()} != shapes:
            raise InputError(f"params must give these latent sites, with these shapes: {shapes}.")
        truth = arrays.one_row(truth) if bound.joint else truth
        if not np.isfinite(jax.jit(self._unconstrained)(truth)).all():
            raise InputError(f"params are not all inside their priors' supports: {params!r:.200}.")
        return truth

    def _unconstrained(self, truth: Tree) -> jax.Array:
        density = self._model.density

        def one(target: Target, truth: Tree) -> jax.Array:
            run = density.on_row(target.params, density.placeholder())
            return density.flatten(unconstrain_fn(run, (), {}, truth))

        return self._model.over_posteriors(one, self._targets, jax.tree.map(jnp.asarray, truth))

    def init(self, key: jax.Array) -> jax.Array:
        """The true parameters. See `pb.Environment`."""
        if self._truth is not None:
            return self._unconstrained(self._truth)
        keys = jax.random.split(key, self._model.n_posteriors)
        return self._model.over_posteriors(Target.sample_prior, self._targets, keys)

    def round(self, key: jax.Array, world: jax.Array, t: jax.Array) -> Round:
        """New contexts, and the arms' values in them. See `pb.Environment`."""
        request = self._request(key)
        return Round(self._model.values(self._targets, world, request), **request)

    def margins(self, site: str, world: jax.Array, now: Round) -> jax.Array | None:
        """By how much the arms meet a requirement, if the model has it. See `pb.Environment`."""
        density, request = self._model.density, {name: getattr(now, name) for name in self._sources}
        params = jax.tree.map(itemgetter(0), self._targets.params)
        if site not in density.trace(params, world[0], density.placeholder())[1]:
            return None
        margin = partial(contract.margin, density, site)
        return self._model.over_arms(margin, self._targets, world, request)

    def reward(self, key: jax.Array, world: jax.Array, now: Round, arm: jax.Array) -> Tree:
        """A draw from the model's likelihood. See `pb.Environment`."""
        bound, density = self._model, self._model.density
        target, z = jax.tree.map(itemgetter(bound.posterior_of(arm)), (self._targets, world))
        request = {name: getattr(now, name) for name in self._sources}
        data = arrays.one_row(bound.row(request, arm, density.placeholder()["reward"]))
        outcomes, structure = jax.tree.flatten(data["reward"])
        model = handlers.substitute(density.call, target.constrain(z))
        if isinstance(density.call, discrete.SummedOut):
            # The row's discrete latents are drawn, and the same again for each outcome.
            plain, latents = density.call.model, target.constrain(z)
            latent_key, key = jax.random.split(key)

            def run_on(reward: Tree) -> Callable[[], None]:
                return partial(plain, target.params, data | {"reward": reward})

            drawn = discrete.drawn_before_the_reward(latent_key, run_on, data["reward"], latents)
            model = handlers.substitute(plain, latents | drawn)

        # One outcome at a time, in the model's order, since a later one may read an earlier one.
        waiting = list(range(len(outcomes)))
        for site_key in jax.random.split(key, len(outcomes)):
            data["reward"] = jax.tree.unflatten(structure, outcomes)
            sites = _trace(model, target.params, data).values()
            observed = [
                (i, site["fn"])
                for site in sites
                for i in waiting
                if site["type"] == "sample" and site["value"] is outcomes[i]
            ]
            if not observed:
                raise ModelError(_ONLY_OBSERVED)
            i, distribution = observed[0]
            shape = outcomes[i].shape
            batch = shape[: len(shape) - distribution.event_dim]
            outcomes[i] = distribution.expand(batch).sample(site_key).astype(outcomes[i].dtype)
            waiting.remove(i)
        return jax.tree.unflatten(structure, [outcome[0] for outcome in outcomes])


@dataclass(frozen=True, eq=False)
class _RandomRow:
    """A source that draws one of `size` rows."""

    rows: Tree
    size: int

    def __call__(self, key: jax.Array) -> Tree:
        row = jax.random.randint(key, (), 0, self.size)
        return jax.tree.map(lambda column: jnp.asarray(column)[row], self.rows)


def _as_source(name: str, source: Any) -> Source:
    if callable(source):
        return source
    rows = arrays.as_arrays(name, source)
    size = np.shape(jax.tree.leaves(rows)[0])[:1]
    if size in ((), (0,)):
        raise InputError(f"{name} must be a function of a key, or have at least one row.")
    arrays.check_length(name, rows, size[0], "row")
    return _RandomRow(rows, size[0])


def _one_value(source: Source) -> Tree:
    """A value that the source can give, on which to check the model."""
    if isinstance(source, _RandomRow):
        return jax.tree.map(itemgetter(0), source.rows)
    # A new key for compiled code each time, since the function may read variables that change.
    return _drawn(Static(partial(source)), np.zeros(2, np.uint32))


@compiled(runs_once=True)
def _drawn(source: Static, key: jax.Array) -> Tree:
    """One program, since JAX would otherwise compile each of the source's operations in turn."""
    return source.value(as_key(key))


def _trace(model: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    with HANDLERS:
        return handlers.trace(model).get_trace(*arguments)
