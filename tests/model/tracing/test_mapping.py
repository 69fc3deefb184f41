"""Mapping over a last axis agrees with `jax.vmap`, in values and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl_bandits.model.tracing.mapping import over_last_axis, pruned
from tests.compiling import quick_jit


def _loop(z, x):
    def step(state, entry):
        return (state[0] * 0.5 + entry * z["w"][0], state[1] + entry), None

    moving, fixed = jax.lax.scan(step, (0.0, 0.0), x)[0]
    return moving * fixed


FUNCTIONS = {
    "a mixture": lambda z, x: jax.nn.logsumexp(jax.nn.log_softmax(z["w"]) - (x - z["level"]) ** 2),
    "a table": lambda z, x: (z["w"][x.argsort()] * x).sum() + z["w"] @ x,
    "one entry": lambda z, x: z["w"][x.argmax()] ** 2 + z["w"][-1 - x.argmin()],
    "a row, a column and a cell": lambda z, x: (
        (table := jnp.outer(z["w"], jnp.sin(z["w"])))[x.argmax()] @ table[:, x.argmin()]
        + table[x.argmin(), x.argmax()]
        + (jnp.take_along_axis(table, x.argsort()[:, None], axis=1)[:, 0] @ x)
    ),
    "an entry that is out of range": lambda z, x: (
        z["w"].at[x.argsort() + 1].get(mode="fill", fill_value=2.0) @ x + z["w"][x.argmax() + 2]
    ),
    "an entry that a parameter picks": lambda z, x: z["w"][(z["w"] * x).argmax()],
    "a square": lambda z, x: (jnp.outer(z["w"], x) @ jnp.outer(x, x) + jnp.eye(3)).T[0, 1],
    "a loop that carries data too": _loop,
    "a branch": lambda z, x: jax.lax.cond(z["level"] > 0, jnp.sum, jnp.prod, z["w"] * x),
    "data alone": lambda z, x: x.sum(),
}


@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_agrees_with_vmap(name, chains):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    z = {"w": rng.normal(size=(3, chains)), "level": rng.normal(size=chains)}

    def with_gradient(mapped, z, rows):
        found, pullback = jax.vjp(lambda z: jax.vmap(mapped, (None, 0))(z, rows), z)
        return found, pullback(jnp.ones_like(found))

    ways = jax.vmap(function, (-1, None)), over_last_axis(function)
    ways += (jax.vmap(pruned(function), (-1, None)),)
    expected, *others = quick_jit(lambda *given: [with_gradient(x, *given) for x in ways])(
        z, rng.normal(size=(4, 3))
    )
    for found in others:
        for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
