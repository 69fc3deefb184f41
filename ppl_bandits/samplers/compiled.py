"""A live agent's posteriors under any `Sampler`, whose functions are compiled and called."""

from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ppl_bandits._utils._compile import Static, compiled
from ppl_bandits._utils._numerics import Tree, is_key, select, zeros_like
from ppl_bandits._utils._streams import Stream, as_key, key_from
from ppl_bandits.data.ageing import Fade
from ppl_bandits.data.history import History
from ppl_bandits.data.rows import MAX_ROWS, Store
from ppl_bandits.model.evaluator import Evaluator
from ppl_bandits.model.hierarchy import hierarchy_of
from ppl_bandits.model.target import Target
from ppl_bandits.samplers.posteriors import Draws
from ppl_bandits.samplers.protocol import Sampler, ability
from ppl_bandits.samplers.stack import Stack

_BLOCK = 256


@compiled(runs_once=True)
def _init(stack: Stack, key: jax.Array, targets: Target) -> Tree:
    return stack.init(as_key(key), targets)


@compiled(static_argnums=(0, 1))
def _draw(
    stack: Stack, room: int, size: int, key: jax.Array, states: Tree, targets: Target, store: Store
) -> tuple[Tree, Tree]:
    """Up to `room` successive draws, so that one compilation serves every size."""

    @jax.jit
    def draw(i: jax.Array, states: Tree) -> tuple[Tree, Tree]:
        states, *drawn = stack.draw(jax.random.fold_in(as_key(key), i), states, targets, store)
        return states, drawn

    def fill(i: jax.Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        states, drawn = draw(i, carry[0])
        return states, jax.tree.map(lambda block, x: block.at[i].set(x), carry[1], drawn)

    one = zeros_like(draw.eval_shape(jnp.int32(0), states)[1])
    blocks = jax.tree.map(lambda x: jnp.broadcast_to(x, (room, *x.shape)), one)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(size), fill, (states, blocks))


@compiled
def _observe(
    stack: Stack, key: jax.Array, states: Tree, targets: Target, store: Store, added: jax.Array
) -> Tree:
    """`added` has each posterior's new rows and observations, and whether it is to be told."""
    (changed,) = jnp.nonzero(added[2], size=len(added[2]))

    def update(i: jax.Array, states: Tree) -> Tree:
        own = changed[i]
        own_key = jax.random.fold_in(as_key(key), own)
        return stack.observe(own_key, states, targets, store, own, (added[0, own], added[1, own]))

    return jax.lax.fori_loop(0, jnp.count_nonzero(added[2]), update, states)


@compiled(static_argnums=())
def _mixed(chosen: jax.Array, if_chosen: Tree, others: Tree) -> Tree:
    return jax.vmap(select)(chosen, if_chosen, others)


class Compiled(NamedTuple):
    """`Posteriors` whose states lie on the device. They compile again when the store grows."""

    stack: Stack
    targets: Target
    entropy: int
    states: Tree

    @property
    def most_observations(self) -> int:
        return MAX_ROWS

    @property
    def advice(self) -> str:
        hierarchy = hierarchy_of(self.stack.model.target_of(self.targets, 0))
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
        stack, targets = Stack(evaluator.model, Static(sampler)), jax.device_put(evaluator.targets)
        fresh = cls(stack, targets, entropy, _init(stack, Stream(entropy).first_key, targets))
        return fresh._observed(history, history.sizes, history.totals) if history.size else fresh

    def _drawn(self, rng: np.random.Generator, store: Store, size: int) -> tuple["Compiled", Tree]:
        now, parts, room = self, [], 1 if size == 1 else _BLOCK
        for start in range(0, size, room):
            wanted = min(room, size - start)
            given = wanted, key_from(rng), now.states, self.targets, store
            states, (z, info, faults) = _draw(self.stack, room, *given)
            now = now._replace(states=states)
            parts.append((np.asarray(z)[:wanted], info, np.bitwise_or.reduce(np.asarray(faults))))
        return now, parts

    def serve(
        self, rng: np.random.Generator, history: History, size: int
    ) -> tuple["Compiled", np.ndarray, np.ndarray | None]:
        now, parts = self._drawn(rng, history.store(), size)
        z, _, faults = zip(*parts, strict=True)
        return now, np.concatenate(z), np.bitwise_or.reduce(faults)

    def serve_one(
        self, rng: np.random.Generator, history: History
    ) -> tuple["Compiled", np.ndarray, np.ndarray | None]:
        now, ((z, _, faults),) = self._drawn(rng, history.store(), 1)
        return now, z[0], faults if faults.any() else None

    def sample(
        self, rng: np.random.Generator, history: History, posterior: int, size: int
    ) -> np.ndarray:
        return self.serve(rng, history, size)[1][:, posterior]

    def chance(self, request: Tree, candidates: np.ndarray, arm: int) -> None:
        return None

    def fresh_draws(
        self, rng: np.random.Generator, history: History, chains: int, size: int
    ) -> Iterator[Draws]:
        copies, store = [self] * chains, jax.device_put(history.store())
        for start in range(0, size, _BLOCK):
            # Never 1, so that a read-only method compiles only the block.
            wanted, found = min(_BLOCK, size - start), []
            for chain, copy in enumerate(copies):
                copies[chain], ((z, info, faults),) = copy._drawn(rng, store, max(wanted, 2))
                found.append(
                    (
                        z[:wanted],
                        jax.tree.map(itemgetter(slice(wanted)), jax.device_get(info)),
                        faults,
                    )
                )
            z, info, faults = jax.tree.map(lambda *parts: np.stack(parts), *found)
            yield Draws(z, info, np.bitwise_or.reduce(faults))

    def learnt(self, history: History, before: History) -> "Compiled":
        return self._observed(history, history.sizes - before.sizes, history.totals - before.totals)

    def learnt_one(
        self, history: History, before: History, posterior: int, row: Tree, weight: float
    ) -> "Compiled":
        return self.learnt(history, before)

    def faded(self, history: History, before: History, fade: Fade) -> "Compiled":
        changed = fade.posteriors(history)
        if not ability(self.stack.sampler, "_rereads_rows"):
            return self._restarted(history, changed)
        now = self._restarted(history, [p for p in changed if 2 * history.mass(p) < before.mass(p)])
        nothing = 0 * history.sizes
        return now._observed(history, nothing, nothing, np.isin(np.arange(len(nothing)), changed))

    def compacted(self, history: History, before: History, afresh: Collection[int]) -> "Compiled":
        if not ability(self.stack.sampler, "_rereads_rows"):
            afresh = history.changed_since(before) + list(afresh)
        return self._restarted(history, afresh)

    def _restarted(self, history: History, posteriors: Collection[int]) -> "Compiled":
        """With some begun again on their rows, as a sampler that only ever adds rows must be."""
        if not posteriors:
            return self
        chosen = np.isin(np.arange(len(history.sizes)), list(posteriors))
        fresh = _init(self.stack, Stream(self.entropy).first_key, self.targets)
        now = self._replace(states=_mixed(chosen, fresh, self.states))
        return now._observed(history, chosen * history.sizes, chosen * history.totals)

    def _observed(
        self, history: History, rows: np.ndarray, observations: np.ndarray, chosen: Any = None
    ) -> "Compiled":
        key = Stream(self.entropy, history.total if history.is_weighted else history.size).key
        added = np.array([rows, observations, rows if chosen is None else chosen], np.int32)
        states = _observe(self.stack, key, self.states, self.targets, history.store(), added)
        return self._replace(states=jax.block_until_ready(states))

    def merged(self, before: "Compiled", latest: "Compiled") -> "Compiled":
        return self

    def regrouped(self, evaluator: Evaluator, history: History, kept: np.ndarray) -> "Compiled":
        stack, targets = Stack(evaluator.model, self.stack.static_sampler), evaluator.targets
        states = jax.tree.map(lambda x: _on_host(x)[kept], self.states)
        if len(kept) < evaluator.model.n_posteriors:

            def joined(old: Tree, new: jax.Array) -> Tree:
                return (jnp if is_key(new) else np).concatenate([old, _on_host(new)[len(kept) :]])

            states = jax.tree.map(
                joined, states, _init(stack, Stream(self.entropy).first_key, targets)
            )
        return Compiled(stack, jax.device_put(targets), self.entropy, jax.device_put(states))

    def warm_up(self, history: History) -> None:
        rng, store = np.random.default_rng(0), history.store()
        self._drawn(rng, store, 1), self._drawn(rng, store, 2), self.learnt(history, history)

    def saved(self, history: History) -> Tree:
        return self.state()

    def loaded(self, saved: Tree, history: History) -> Self:
        return self.resumed(saved, history)  # type: ignore[return-value]

    def state(self) -> Tree:
        return self.states

    def resumed(self, state: Tree, history: History) -> "Compiled":
        return self._replace(states=jax.device_put(state))


def _on_host(leaf: jax.Array) -> Tree:
    # Random keys, which a sampler may keep, have no NumPy form.
    return leaf if is_key(leaf) else np.asarray(leaf)
