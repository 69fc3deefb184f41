"""`pb.SGLD` and `pb.ULA` where `NUTS(model)` would stand."""

import pickle

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.model import ordinary
from tests.checks import SIGMAS, assert_follows, assert_share

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5000, 2))
Y = X @ [1.0, -2.0] + RNG.normal(size=5000)
KEY = jax.random.key(0)


def regression(X, prior_sd, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, prior_sd))
    numpyro.deterministic("total", beta.sum())
    with numpyro.plate("data", X.shape[0]):
        numpyro.sample("obs", dist.Normal(X @ beta, 1), obs=y)


def assert_right(beta, x, y):
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    for j, mean in enumerate(covariance @ x.T @ y):
        assert_follows(np.asarray(beta)[..., j].ravel(), stats.norm(mean, covariance[j, j] ** 0.5))


def mcmc(kernel, **options):
    return MCMC(kernel, **{"num_warmup": 5, "num_samples": 1000, "progress_bar": False} | options)


@pytest.mark.parametrize(
    ("kernel", "method"),
    [(pb.SGLD, "vectorized"), (pb.ULA, "sequential"), (pb.ULA, jax.vmap)],
)
def test_chains_differ_and_arviz_reads_them(kernel, method):
    chains = 2 if method == "sequential" else 4
    run = mcmc(kernel(regression), num_chains=chains, chain_method=method)
    fields = ("potential_energy", "accept_prob", "num_steps", "z.beta")
    run.run(KEY, X, np.ones(2), y=Y, extra_fields=fields)
    beta = run.get_samples(group_by_chain=True)["beta"]
    assert_right(beta, X, Y)
    assert len(np.unique(beta[:, 0, 0])) == chains

    tree = arviz.from_numpyro(run)
    assert tree.posterior["total"].shape == tree.sample_stats["diverging"].shape == (chains, 1000)
    first = np.asarray(beta[0, 0], float)
    log_joint = stats.norm.logpdf(Y - X @ first).sum() + stats.norm.logpdf(first).sum()
    assert tree.sample_stats["lp"][0, 0] == pytest.approx(log_joint, abs=0.05)


def test_warm_up_then_run_twice_then_change_the_data():
    run = mcmc(pb.SGLD(regression), num_chains=2, chain_method="vectorized", jit_model_args=True)
    run.warmup(KEY, X[:50], np.ones(2), y=Y[:50])
    results = []
    for seed in (1, 2):
        run.run(jax.random.key(seed), X[:50], np.ones(2), y=Y[:50])
        results.append(run.get_samples()["beta"])
        assert_right(results[-1], X[:50], Y[:50])
    assert run.sampler.rows == ("X", "y")
    assert (results[0] != results[1]).any()

    one_changed = Y[:50] + 100 * (np.arange(50) == 17)
    for x, y in [(X[:50], one_changed), (X, Y + 3 * X[:, 0])]:
        run.post_warmup_state = run.last_state
        run.run(run.post_warmup_state.rng_key, x, np.ones(2), y=y)
        assert_right(run.get_samples()["beta"], x, y)


@pytest.mark.parametrize("method", ["sequential", jax.vmap])
def test_traced_arguments_get_their_own_warm_up_with_its_modes(method):
    def squared(y):
        m = numpyro.sample("m", dist.Normal(0.3, 1))
        numpyro.sample("y", dist.Normal(m**2, 1), obs=y)

    chains = 1 if method == "sequential" else 2
    run = mcmc(pb.SGLD(squared), num_chains=chains, chain_method=method, jit_model_args=True)
    for y in (2 + Y[:1000] / 3, 9 + Y[:1000] / 3):
        run.run(KEY, y)
        m = np.asarray(run.get_samples()["m"])
        assert_share(m[::2] > 0, 1 / (1 + np.exp(-0.6 * y.mean() ** 0.5)))
        assert_follows(abs(m), stats.norm(y.mean() ** 0.5, (4 * y.sum()) ** -0.5), 0.15)


def test_a_run_inside_jit_is_refused_with_the_way_out():
    run = mcmc(pb.ULA(regression))
    with pytest.raises(ValueError, match="outside jit and vmap, and set jit_model_args=True"):
        jax.jit(lambda y: run.run(KEY, X[:9], np.ones(2), y=y))(Y[:9])


def standard_normal():
    numpyro.sample("x", dist.Normal().expand([20]))


def test_textbook_ula_has_its_known_bias_and_pickles():
    run = mcmc(pb.ULA(standard_normal, step_size=0.1, precondition=False), num_samples=20_000)
    run.run(KEY, init_params={"x": np.full(20, 3.0)})
    x = np.asarray(pickle.loads(pickle.dumps(run)).get_samples()["x"][20:], float)
    squared_correlation = 0.9**12
    error = 1.053 * np.sqrt(2 * (1 + squared_correlation) / (1 - squared_correlation) / x.size)
    assert abs(x.var() - 1 / (1 - 0.1 / 2)) < SIGMAS * error < 0.053 / 2


def test_a_kernel_that_diverges_warns():
    run = mcmc(pb.ULA(standard_normal, step_size=3.0, precondition=False))
    with pytest.warns(pb.SamplerWarning, match="diverging"):
        run.run(KEY)
        assert run.get_extra_fields()["diverging"][-1]


def split(model, *args, rows=None):
    return ordinary.find_split(model, ordinary.bind(model, args, {}), rows)


def counted(n, groups, data):
    means = numpyro.sample("means", dist.Normal().expand([groups]))
    with numpyro.plate("rows", n):
        numpyro.sample("y", dist.Normal(means[data["group"]], 1), obs=data["y"])


def two_samples(before, after):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("before", dist.Normal(mean, 1), obs=before)
    numpyro.sample("after", dist.Normal(mean, 1), obs=after)


def random_walk(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("drift", dist.Normal()) + y[:-1]), obs=y[1:])


def test_rows_may_be_in_a_dict_and_counted_by_an_integer():
    found = split(counted, 30, 3, {"group": np.arange(30) % 3, "y": Y[:30]})
    assert (found.rows, found.sizes, found.likelihood_sites) == (("data",), ("n",), {"y"})


def test_ambiguous_rows_must_be_named():
    with pytest.raises(pb.ModelError, match="rows=\\('after',\\) or rows=\\('before',\\)"):
        split(two_samples, Y[:10], Y[:900])
    assert split(two_samples, Y[:10], Y[:900], rows=["after"]).likelihood_sites == {"after"}
    with pytest.raises(pb.ModelError, match="must name array arguments of one length"):
        split(two_samples, Y[:10], Y[:900], rows=["afterwards"])


def test_dependent_rows_are_never_split():
    with pytest.warns(pb.SamplerWarning, match="every gradient reads all the data"):
        assert split(random_walk, Y).rows == ()
    with pytest.raises(pb.ModelError, match="not independent"):
        split(random_walk, Y, rows=["y"])


def test_a_model_with_a_latent_for_each_row_uses_all_its_data():
    def effects(y):
        with numpyro.plate("groups", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal()), 1), obs=y)

    run = mcmc(pb.SGLD(effects), num_samples=3000)
    run.run(KEY, Y[:8])
    assert_follows(np.asarray(run.get_samples()["effect"][:, 5]), stats.norm(Y[5] / 2, 0.5**0.5))
