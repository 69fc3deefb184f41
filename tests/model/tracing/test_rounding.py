"""A translation into NumPy agrees with XLA at every threshold, or is not used."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent import rounding
from ppl_bandits.model.program import Program
from tests.checks import assert_follows
from tests.compiling import quick_jit

RNG, LANES = np.random.default_rng(0), 4096
# Data are round numbers, so that they land on thresholds, or else are extreme.
REALS = np.float32([*range(-12, 13), 20, 30, 50, 70, 100, 0.1, 0.3, 0.7, 2.5, 1e-40, -1e-40, 1e-25])
WHOLES = np.int32([*range(-3, 8), 130, 300, 2**30, 2**31 - 1, -(2**31)])
DRAWS = RNG.normal(size=(LANES, 3)).astype(np.float32)
ROWS = {"x": RNG.choice(REALS, (LANES, 3)), "k": RNG.choice(WHOLES, (LANES, 3))}
ROWS["x"][::4, 0] = 0
# A posterior's constants reach NumPy in the type in which the user gave them.
CONSTANTS = {"n": np.int64([3, 2**20, 2**30])}
SHAPES = jax.eval_shape(lambda: (CONSTANTS, DRAWS[0], jax.tree.map(lambda x: x[0], ROWS)))

SMOOTH = [
    *(f"({{real}} {sign} {{real}})" for sign in "+-*"),
    *("({real} / 100)", "({real} / 7)", "({real} * 0.1 + {real})", "({real} + 0.1 + 0.2)"),
    *(
        "jnp.maximum({real}, {real})",
        "jnp.clip({real}, -5, 5)",
        "jnp.where({truth}, {real}, {real})",
    ),
    *("jnp.log1p(abs({real}))", "jnp.sqrt(abs({real}))", "jnp.square({real})", "(-{real})"),
    *("(x * {real}).sum()", "(x @ z)", "(x @ x)", "x[{whole} % 3]"),
    *("(x * {real}).cumsum()[1]", "jnp.stack([{real}, {real}]).sum()"),
]
STEPS = ["jnp.floor({real})", "jnp.ceil({real})", "jnp.sign({real})", "{whole}.astype(float)"]
GRAMMAR = {
    "real": [*SMOOTH, *SMOOTH, *STEPS, "{real}.astype(jnp.bfloat16).astype(float)"],
    "whole": [
        *(f"({{whole}} {sign} {{whole}})" for sign in "+-*"),
        *("(k * {whole}).sum()", "(k @ k)", "jax.lax.rem({whole}, {whole})", "k[{whole}]"),
        *("{whole}.astype(jnp.uint8).astype(int)", "{real}.astype(jnp.uint8).astype(int)"),
        *("{whole}.astype(jnp.int8).astype(int)", "jnp.where({truth}, {whole}, {whole})"),
    ],
    "truth": [
        *(f"({{real}} {sign} {{threshold}})" for sign in (">", ">=", "<", "==")),
        *("({real} <= {real})", "({whole} > {whole})", "{real}.astype(bool)"),
    ],
}
LEAVES = {
    "real": ["x[0]", "x[1]", "x[2]", "x[1]", "z[0]", "z[1]", "(z[2] * x[0])"],
    "whole": ["k[0]", "k[1]", "k[2]", "n[0]", "n[1]", "n[2]"],
    "truth": ["(x[2] > 0)", "(z[0] > 0)"],
    "threshold": ["0", "0", "0.05", "0.1", "0.3", "1", "3"],
}


def generated(rng, kind, depth):
    """The source of a random expression."""
    forms = GRAMMAR[kind] if depth and kind in GRAMMAR else LEAVES[kind]
    first, *rest = str(rng.choice(forms)).split("{")
    holes = (part.split("}") for part in rest)
    return first + "".join(
        generated(rng, kind, rng.integers(depth - 2, depth).clip(0)) + after
        for kind, after in holes
    )


def function_of(source):
    def function(constants, z, row):
        return eval(source, {"jax": jax, "jnp": jnp, "dist": dist, "z": z, **constants, **row})

    return function


def disagreements(sources, **options):
    """For each expression that is translated, the number of rows on which it differs from XLA."""
    programs = {x: Program(function_of(x), *SHAPES, **options) for x in sources}
    programs = {source: x for source, x in programs.items() if x.is_translated}

    def of_one(*given):
        return [function_of(source)(*given) for source in programs]

    expected = quick_jit(jax.vmap(of_one, (None, 0, 0)))(CONSTANTS, DRAWS, ROWS)
    found = {}
    for (source, program), theirs in zip(programs.items(), map(np.asarray, expected), strict=True):
        found[source] = np.count_nonzero(program((LANES,), CONSTANTS, DRAWS, ROWS)[0] != theirs)
        # Single numbers take another route.
        for lane in range(64):
            row = {name: column[lane] for name, column in ROWS.items()}
            found[source] += program((), CONSTANTS, DRAWS[lane], row, varying=())[0] != theirs[lane]
    return found


def test_generated_models_agree_with_xla_on_every_row_or_are_compiled():
    rng = np.random.default_rng(0)
    sources = [generated(rng, kind, 3) for kind in ["truth", "truth", "whole"] * 100]
    found = disagreements(sources)
    assert {source: count for source, count in found.items() if count} == {}
    assert len(found) > len(sources) / 3
    # Without the rule on rounding, some of these very models would disagree.
    assert any(disagreements(set(sources) - set(found), is_rough=True).values())


@pytest.mark.parametrize(
    "source",
    [
        "x[1] / 100 >= 0.05",
        "z[0] * (x[1] / 100 - 0.05) >= 0",
        "(z[0] * x[0] + x[1]) / 100 >= 0.05",
        "jnp.maximum(z[0], x[1]) / 100 >= 0.05",
        "(x * z[0]).sum() > 0",
        "jnp.floor(x[1] / 100 * 20)",
        "jnp.isnan(jnp.sqrt(x[1] / 100 - 0.05))",
    ],
)
def test_a_jump_on_rounded_data_is_compiled(source):
    assert not Program(function_of(source), *SHAPES).is_translated
    assert disagreements([source], is_rough=True)[source]


@pytest.mark.parametrize(
    "source",
    [
        "dist.Bernoulli(logits=(x - 3) / 100 @ z).log_prob(x[0])",
        "dist.Bernoulli(jax.nn.sigmoid(x @ z)).log_prob(x[0])",
        "dist.Binomial(10, logits=x @ z).log_prob(x[0])",
        "dist.Poisson(jax.nn.softplus(x @ z)).log_prob(x[0])",
        "dist.LogNormal(jnp.clip(x @ z, -1, 1), jnp.exp(z[0])).log_prob(x[0])",
        "jax.nn.leaky_relu(x @ z) + jax.nn.elu(x[1:] / 100 @ z[1:] + z[0]) + jax.nn.relu(x / 100)",
        "x / jnp.linalg.norm(x) @ z + jnp.log(1 + x[0])",
        "jax.nn.sigmoid(z[0] + z[1] * x[0]) / 3 < 0.1",
        "(x * jnp.exp(z)).sum() > 1",
    ],
)
def test_ordinary_models_are_translated(source):
    assert Program(function_of(source), *SHAPES).is_translated


def test_an_agent_decides_on_the_side_of_a_threshold_on_which_it_learns(monkeypatch):
    # In float64, to which it would change, the two happen to agree.
    monkeypatch.setattr(rounding, "can_widen", lambda: False)

    def model(context, reward):
        low, high = numpyro.sample("means", dist.Normal(0, 10).expand([2]))
        mean = jnp.where(context / 100 >= 0.05, high, low)
        numpyro.sample("reward", dist.Normal(mean, 1), obs=reward)

    agent = pb.Agent(model, 1, seed=0)
    agent.update_batch([0] * 100, [10.0, -10.0] * 50, [5.0, 20.0] * 50)
    # XLA makes 5 / 100 a little less than 0.05.
    assert_follows(agent.draw(5.0, size=2000)[:, 0], stats.norm(500 / 50.01, 50.01**-0.5))
