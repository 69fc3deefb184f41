import jax.numpy as jnp
import numpy as np
import pytest

from ppl_bandits.model.tracing.margins import UNGRADED, margin

Z, INF = jnp.array([0.13, 150.0, -2.0]), np.inf


@pytest.mark.parametrize(
    ("holds", "right"),
    [
        (lambda z, x: z[0] < 0.1, -0.3),
        (lambda z, x: z[1] >= x, 0.5),
        (lambda z, x: z[2] < 0, 2),
        (lambda z, x: z[0] > z[2], 2.13),
        (lambda z, x: ~(z[0] > 0.1), -0.3),
        (lambda z, x: (z[0] < 0.1) & (z[1] < x), -0.5),
        (lambda z, x: jnp.logical_or(z[0] < 0.1, z[1] < x), -0.3),
        (lambda z, x: jnp.all(z < jnp.array([0.2, 200, 1])), 0.25),
        (lambda z, x: jnp.any(z > 300), -0.5),
        (lambda z, x: (z < 0.1)[0], -0.3),
        (lambda z, x: (z < 0.1)[jnp.array([x > 200], int)].reshape(()), -0.3),
        (lambda z, x: jnp.stack([z[0] < 0.1, x > 0]).all(), -0.3),
        (lambda z, x: jnp.where(x > 0, z[0] < 0.1, True), -0.3),
        (lambda z, x: (z[0] < 0.1) | (x > 0), INF),
        (lambda z, x: (z[0] < 0.2) & (x < 0), -INF),
        (lambda z, x: z[1] <= 150, UNGRADED),
        (lambda z, x: z[1] < 150, 0),
        (lambda z, x: jnp.log(z[2]) < 1, -INF),
        (lambda z, x: z.argmax() == 1, UNGRADED),
        (lambda z, x: (z > 0).sum() > 2, -UNGRADED),
    ],
)
def test_a_margin_says_by_how_much_a_condition_holds(holds, right):
    found = margin(holds, Z, jnp.array(100.0))
    np.testing.assert_allclose(found, right, rtol=1e-5)
    assert (found > 0) == holds(Z, jnp.array(100.0))
