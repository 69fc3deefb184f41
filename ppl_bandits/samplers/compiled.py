"""The host's posteriors under any `Sampler`, whose functions are compiled and called."""

from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils import _trees
from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree, is_key, on_host, select, zeros_like
from ppl_bandits._utils._streams import Stream, as_key, key_from
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import Store
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.hierarchy import hierarchy_of
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.capabilities import capabilities
from ppl_bandits.samplers.mapped import Mapped
from ppl_bandits.samplers.posteriors import Change, Draws, Dropped, Replaced, Served
from ppl_bandits.samplers.protocol import Sampler

_BLOCK = 256


@compiled(runs_once=True)
def _init(mapped: Mapped, key: jax.Array, targets: Target) -> Tree:
    return mapped.init(as_key(key), targets)


@compiled(static_argnums=(0, 1))
def _draw(
    mapped: Mapped,
    room: int,
    size: int,
    key: jax.Array,
    states: Tree,
    targets: Target,
    store: Store,
    among: jax.Array | None,
) -> tuple[Tree, Tree]:
    """Up to `room` successive draws, so that one compilation serves every size."""

    @jax.jit
    def draw(i: jax.Array, states: Tree) -> tuple[Tree, Tree]:
        states, *drawn = mapped.draw(
            jax.random.fold_in(as_key(key), i), states, targets, store, among
        )
        return states, drawn

    def fill(i: jax.Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        states, drawn = draw(i, carry[0])
        return states, jax.tree.map(lambda block, x: block.at[i].set(x), carry[1], drawn)

    one = zeros_like(draw.eval_shape(jnp.int32(0), states)[1])
    blocks = jax.tree.map(lambda x: jnp.broadcast_to(x, (room, *x.shape)), one)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(size), fill, (states, blocks))


@compiled
def _observe(
    mapped: Mapped, key: jax.Array, states: Tree, targets: Target, store: Store, added: jax.Array
) -> Tree:
    """`added` has each posterior's new rows and observations, and whether it is to be told."""
    (changed,) = jnp.nonzero(added[2], size=len(added[2]))

    def update(i: jax.Array, states: Tree) -> Tree:
        own = changed[i]
        own_key = jax.random.fold_in(as_key(key), own)
        return mapped.observe(own_key, states, targets, store, own, (added[0, own], added[1, own]))

    return jax.lax.fori_loop(0, jnp.count_nonzero(added[2]), update, states)


@compiled(static_argnums=())
def _mixed(chosen: jax.Array, if_chosen: Tree, others: Tree) -> Tree:
    return jax.vmap(select)(chosen, if_chosen, others)


class Compiled(NamedTuple):
    """`Posteriors` whose states lie on the device. They compile again when the store grows."""

    mapped: Mapped
    targets: Target
    entropy: int
    states: Tree

    @property
    def is_large(self) -> bool:
        return False

    @property
    def is_sharpened(self) -> bool:
        return False

    @property
    def advice(self) -> str:
        hierarchy = hierarchy_of(self.mapped.model.target_of(self.targets, 0))
        if hierarchy and hierarchy.centred:
            return (
                f"Write the sites {hierarchy.centred} in their non-centred form, or use "
                'sampler="sgld", which chooses the form itself.'
            )
        return 'Try sampler="sgld", or compare with it by pb.diagnose.'

    @classmethod
    def begin(
        cls, sampler: Sampler, evaluator: Evaluator, history: History, entropy: int
    ) -> "Compiled":
        mapped, targets = (
            Mapped(evaluator.model, Static(sampler)),
            jax.device_put(evaluator.targets),
        )
        fresh = cls(mapped, targets, entropy, _init(mapped, Stream(entropy).first_key, targets))
        return fresh._observed(history, history.sizes, history.totals) if history.size else fresh

    def _drawn(
        self, rng: np.random.Generator, store: Store, among: np.ndarray, size: int
    ) -> tuple["Compiled", Tree]:
        now, parts, room = self, [], 1 if size == 1 else _BLOCK
        chosen = None if len(among) == self.mapped.model.n_posteriors else among.astype(np.int32)
        for start in range(0, size, room):
            wanted = min(room, size - start)
            given = wanted, key_from(rng), now.states, self.targets, store, chosen
            states, (z, info, faults) = _draw(self.mapped, room, *given)
            now = now._replace(states=states)
            parts.append((np.asarray(z)[:wanted], info, np.bitwise_or.reduce(np.asarray(faults))))
        return now, parts

    def draw(
        self, rng: np.random.Generator, history: History, among: np.ndarray, size: int
    ) -> tuple["Compiled", np.ndarray, np.ndarray | None]:
        now, parts = self._drawn(rng, history.store(), among, size)
        z, _, faults = zip(*parts, strict=True)
        found = np.bitwise_or.reduce(faults)
        return now, np.concatenate(z), found if found.any() else None

    def sample(
        self, rng: np.random.Generator, history: History, among: np.ndarray, chains: int, size: int
    ) -> Iterator[Draws]:
        copies, store = [self] * chains, jax.device_put(history.store())
        for start in range(0, size, _BLOCK):
            wanted, found = min(_BLOCK, size - start), []
            for chain, copy in enumerate(copies):
                # Never 1, so that a read-only method compiles only the block.
                copies[chain], ((z, info, faults),) = copy._drawn(rng, store, among, max(wanted, 2))
                info = jax.tree.map(itemgetter(slice(wanted)), jax.device_get(info))
                found.append((z[:wanted], info, faults))
            z, info, faults = jax.tree.map(lambda *parts: np.stack(parts), *found)
            yield Draws(z, info, np.bitwise_or.reduce(faults))

    def chances(self, stream: Stream, served: Served) -> None:
        return None

    def observe(self, history: History, before: History) -> "Compiled":
        return self._observed(history, history.sizes - before.sizes, history.totals - before.totals)

    def observe_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "Compiled":
        return self.observe(history, before)

    def reweigh(self, history: History, before: History, change: Change) -> "Compiled":
        rereads_rows = capabilities(self.mapped.sampler).rereads_rows
        if isinstance(change, Dropped):
            shortened = [] if rereads_rows else history.changed_since(before).tolist()
            return self._restarted(history, [*shortened, *change.changed])
        if isinstance(change, Replaced):
            changed = change.posteriors(history, before).tolist()
        else:
            changed = change.posteriors(history).tolist()
        if not rereads_rows:
            return self._restarted(history, changed)
        now = self._restarted(history, [p for p in changed if 2 * history.mass(p) < before.mass(p)])
        nothing = 0 * history.sizes
        return now._observed(history, nothing, nothing, np.isin(np.arange(len(nothing)), changed))

    def _restarted(self, history: History, posteriors: Collection[int]) -> "Compiled":
        """With some begun again on their rows, as a sampler that only ever adds rows must be."""
        if not posteriors:
            return self
        chosen = np.isin(np.arange(len(history.sizes)), list(posteriors))
        fresh = _init(self.mapped, Stream(self.entropy).first_key, self.targets)
        now = self._replace(states=_mixed(chosen, fresh, self.states))
        return now._observed(history, chosen * history.sizes, chosen * history.totals)

    def _observed(
        self, history: History, rows: np.ndarray, observations: np.ndarray, chosen: Any = None
    ) -> "Compiled":
        key = Stream(self.entropy, history.total if history.is_weighted else history.size).key
        added = np.array([rows, observations, rows if chosen is None else chosen], np.int32)
        states = _observe(self.mapped, key, self.states, self.targets, history.store(), added)
        return self._replace(states=jax.block_until_ready(states))

    def merge(self, before: "Compiled", latest: "Compiled") -> "Compiled":
        return self

    def regroup(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "Compiled":
        mapped, targets = Mapped(evaluator.model, self.mapped.static_sampler), evaluator.targets
        states = jax.tree.map(lambda x: on_host(x)[kept], self.states)
        if len(kept) < evaluator.model.n_posteriors:

            def joined(old: Tree, new: jax.Array) -> Tree:
                return (jnp if is_key(new) else np).concatenate([old, on_host(new)[len(kept) :]])

            states = jax.tree.map(
                joined, states, _init(mapped, Stream(self.entropy).first_key, targets)
            )
        return Compiled(mapped, jax.device_put(targets), self.entropy, jax.device_put(states))

    def fork(self, history: History, entropy: int) -> "Compiled":
        """It holds one run."""
        return self._replace(entropy=entropy)

    def save(self) -> dict[str, np.ndarray]:
        return _trees.named_arrays(self.states)

    def load(self, saved: dict[str, np.ndarray], history: History) -> "Compiled | None":
        found = _trees.from_named_arrays(saved, self.states)
        return found and self.resumed(found[0])

    def state(self) -> Tree:
        return self.states

    def resumed(self, state: Tree) -> "Compiled":
        return self._replace(states=jax.device_put(state))
