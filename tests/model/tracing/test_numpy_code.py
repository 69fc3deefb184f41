"""Translations into NumPy against JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ppl_bandits as pb
from ppl_bandits.model.program import Program
from ppl_bandits.model.programs import as_request

TABLE = np.arange(12.0, dtype=np.float32).reshape(4, 3)
FUNCTIONS = {
    "choices": lambda z, row: jnp.where(row["k"] > 1, jnp.log(row["x"][0]), jnp.clip(z[1], -1, 1)),
    "extremes": lambda z, row: jnp.maximum(jnp.log(z[0]), jnp.minimum(jnp.sqrt(z[1]), row["k"])),
    "products": lambda z, row: jnp.tanh(jnp.outer(z, row["x"]) @ TABLE.T).sum(axis=0),
    "tables": lambda z, row: jnp.asarray(TABLE)[row["k"][None]] @ z + z[jnp.array([2, 0])][:, None],
    "shapes": lambda z, row: jnp.concatenate([z[::2], row["x"], jnp.ones(1)]).reshape(2, 1, 3),
    "stacks": lambda z, row: jnp.stack([jnp.outer(z, row["x"][:1]), jnp.ones((3, 1))], axis=1),
    "beta": lambda z, row: jax.scipy.special.betaln(jnp.exp(z), 1 + row["x"][0] ** 2),
    "running sums": lambda z, row: jnp.outer(z, row["x"]).cumsum(0) + jnp.cumsum(z[:1]),
    "axes": lambda z, row: (
        jnp.transpose(jnp.outer(z, row["x"][:2])[:, :, None] * TABLE[:, 0], (1, 2, 0))
        + jax.lax.broadcast_in_dim(jnp.outer(row["x"], z[1:]), (2, 4, 3), (2, 0))
    ),
    "an output for each arm": lambda z, row: (
        jax.vmap(lambda own, k: own[k])((z + row["x"])[None], row["k"][None])
        + (z * row["x"])[None][jnp.arange(1), row["k"][None]]
        + jax.nn.one_hot(row["k"], 3) @ z
    ),
    "gradients": lambda z, row: jax.grad(lambda z: jax.nn.softplus(row["x"] @ z) * z.sum())(z),
    "constants": lambda z, row: jnp.ones((2, 1)),
}
VECTOR, CODE = jax.ShapeDtypeStruct((3,), np.float32), jax.ShapeDtypeStruct((), np.int32)
SHAPES = VECTOR, {"x": VECTOR, "k": CODE}
PROGRAMS = {name: Program(f, *SHAPES) for name, f in FUNCTIONS.items()}
TRUTHS = {
    name: jax.jit(jax.vmap(jax.vmap(f, (None, 0)), (0, None))) for name, f in FUNCTIONS.items()
}
NUMBERS = st.integers(-24, 24).map(lambda n: n / 8)


@pytest.mark.parametrize("name", FUNCTIONS)
@given(
    z=arrays(np.float32, (2, 3), elements=NUMBERS),
    x=arrays(np.float32, (4, 3), elements=NUMBERS),
    k=arrays(np.int32, 4, elements=st.integers(-4, 6)),
)
def test_lanes_broadcast_and_single_numbers_agree(name, z, x, k):
    program, expected = PROGRAMS[name], np.asarray(TRUTHS[name](z, {"x": x, "k": k}))
    assert program.is_translated
    for found, wanted in [
        (program((2, 4), z[:, None], {"x": x, "k": k}), expected),
        (program((2,), z, {"x": x[1], "k": k[1]}), expected[:, 1]),
        (program((2,), z, {"x": x[1], "k": k[1]}, varying=(0,)), expected[:, 1]),
        (program((4,), z[0], {"x": x, "k": k}, varying=(1,)), expected[0]),
        (program((), z[0], {"x": x[1], "k": k[1]}), expected[0, 1]),
        (program((), z[0], {"x": x[1], "k": k[1]}, varying=()), expected[0, 1]),
    ]:
        assert found[0].shape == wanted.shape
        np.testing.assert_allclose(found[0], wanted, rtol=1e-4, atol=1e-5)


def test_an_uncommon_operation_is_compiled_instead():
    program = Program(lambda z, row: jnp.sort(z) * row["k"], *SHAPES)
    z = np.random.default_rng(0).normal(size=(700, 3)).astype(np.float32)
    assert not program.is_translated
    np.testing.assert_array_equal(program((700,), z, {"x": z, "k": np.int32(2)})[0], 2 * np.sort(z))


def test_names_of_columns_are_never_code():
    name = "'] + __import__('sys').exit() + a0['"
    program = Program(lambda row: 2 * row[name], {name: VECTOR})
    assert program((), {name: np.ones(3)})[0].tolist() == [2, 2, 2]


F = pb.families
FAMILIES = [F.Gaussian(), F.Bernoulli(), F.Poisson(), F.NormalInverseGamma(), F.LinearGaussian()]


def assert_translations_agree(bandit):
    evaluator, rng = bandit.evaluator, np.random.default_rng(0)
    z = rng.normal(0, 2, (50, bandit.model.density.dim)).astype(np.float32)
    rows = jax.tree.map(
        lambda x: rng.integers(2, size=(50, *x.shape)).astype(x.dtype), evaluator.row
    )
    request = as_request(rows)
    programs, params = evaluator.programs, evaluator.params_of(0)
    for program, row in ((programs.log_likelihood, rows), (programs.value, request)):
        leaves = jax.tree.leaves((params, z, row))
        expected = program._compiled((50,), leaves)[0]
        np.testing.assert_allclose(program((50,), params, z, row)[0], expected, 1e-3, 1e-3)


@pytest.mark.parametrize(
    "family", [*FAMILIES, F.LinearArms(TABLE[:2])], ids=lambda x: type(x).__name__
)
def test_the_families_translations_agree(family):
    agent = pb.Agent(family, 2)
    agent.select(np.ones(3) if isinstance(family, F.LinearGaussian) else None)
    assert_translations_agree(agent._now.bandit)
