"""The default sampler and Laplace against NUTS, on every model in models/ but the largest.

python -m benchmarks.gallery [MODEL ...]

NUTS takes most of the time, so its results are kept in results/gallery. Delete that folder after
changing a model.
"""

import sys
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import counting_warnings, mean_and_error, publish_rows
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent.access import snapshot_at
from ppl_bandits.cli import model_file
from ppl_bandits.data.arms import Arms
from ppl_bandits.data.rows import Rows
from ppl_bandits.diagnostics import measures, nuts
from ppl_bandits.diagnostics.reference import posteriors
from ppl_bandits.model.target import Target
from ppl_bandits.samplers import potential
from ppl_bandits.samplers.newton import fit_laplace
from ppl_bandits.samplers.whitening import Whitening
from ppl_bandits.simulation.simulate import fit_together

# benchmarks/posteriors and benchmarks/catalogue.py measure these.
ELSEWHERE = {"network", "ids", "embeddings", "news"}
ROOT = Path(__file__).parents[1]
SIZES, SEEDS, DRAWS = (20, 1000, 100_000), 3, 5000
SINGLY = 200
# On more distinct rows than this NUTS takes minutes, and the posterior is nearly Gaussian.
MANY_ROWS = 20_000
HORIZON, RUNS = 500, 40
# NUTS diverges in a centred hierarchy's funnel. The other form has the same posterior of values.
SAME_POSTERIOR = {"hierarchical_clicks_centred": "hierarchical_clicks"}


class Example:
    def __init__(self, name: str) -> None:
        self.name, self.file = name, model_file.load(ROOT / "models" / f"{name}.py")
        self.n_arms = len(Arms(self.file.arms))
        self._play = jax.jit(self._rounds)

    def agent(self, sampler: str, seed: int) -> pb.Agent:
        model, arms, settings, _ = self.file
        return pb.Agent(model, arms, sampler=sampler, seed=seed, **settings)

    def _rounds(self, seed: int, arms: jax.Array) -> Tree:
        env, keys = self.file.env, jax.random.split(jax.random.key(seed), (len(arms) + 1, 2))
        world = env.init(keys[0, 0])

        def one(key: jax.Array, arm: jax.Array) -> Tree:
            now = env.round(key[0], world, 0)
            return now, env.reward(key[1], world, now, arm)

        return jax.vmap(one)(keys[1:], arms)

    def loaded(self, sampler: str, seed: int, size: int, singly: int) -> tuple[pb.Agent, dict]:
        """An agent whose first arm has had 99% of `size` rounds, and a request that is new."""
        shares = [0.99] + [0.01 / (self.n_arms - 1)] * (self.n_arms - 1)
        arms = np.random.default_rng(seed).choice(self.n_arms, SIZES[-1] + 1, p=shares)
        now, rewards = jax.device_get(self._play(seed, arms))
        agent = self.agent(sampler, seed)
        fit_together(agent, self.file.env)
        labels = np.array(agent.arms)[arms]
        shown = None if now.arm_context is None else now.arm_context[np.arange(len(arms)), arms]

        def part(rows: slice) -> Tree:
            return jax.tree.map(itemgetter(rows), (labels, rewards, now.context, shown))

        def request(row: int) -> dict:
            both = {"context": now.context, "arm_context": now.arm_context}
            return {name: x[row] for name, x in both.items() if x is not None}

        head = max(size - singly, 0)
        for rows in [slice(head), *(slice(i, i + 1) for i in range(head, size))]:
            if rows.start is not None:
                agent.select(**request(rows.start))
            *given, arm_context = part(rows)
            agent.update_batch(*given, arm_context=arm_context)
        return agent, request(-1)

    def nuts_values(self, seed: int, size: int) -> np.ndarray:
        agent, request = self.loaded("sgld-paper", seed, size, singly=0)
        setup, bandit, request = snapshot_at(agent, *map(request.get, ("context", "arm_context")))
        if self.name == "hierarchical_scores":
            data, _ = bandit.history.take(slice(size))
            return truth.normal_hierarchy_gains(seed, data["arm"], data["reward"], DRAWS)
        stream, z = Stream.spawn(seed, 1)[0], []
        for target, rows in posteriors(setup, bandit):
            if rows.size > MANY_ROWS and (quick := _metropolis(seed, target, rows)) is not None:
                z.append(quick)
                continue
            found = nuts.checked_draws(stream, target, rows, DRAWS // nuts.CHAINS)
            z.append(found.z.reshape(DRAWS, -1))
            for doubt in found.doubts():
                print(f"NUTS on {self.name}, {size} rows, seed {seed}: {doubt}", file=sys.stderr)
        return bandit.evaluator.values_of_many(np.stack(z, axis=1), request)

    def regret(self, sampler: str) -> np.ndarray:
        result = pb.simulate(self.agent(sampler, 0), self.file.env, horizon=HORIZON, runs=RUNS)
        return result.regret.values[:, -1]


@jax.jit
def _proposals(target: Target, rows: Rows, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Draws from the Gaussian at the mode, and the logs of their importance weights."""
    start = Whitening.unit(target.prior_centre())
    laplace, _ = fit_laplace(target, potential.posterior_of(target, rows), start)
    z = jax.vmap(laplace.at)(u)

    def gain(z: jax.Array) -> jax.Array:
        # Row by row from the mode, since float32 could not resolve the difference of two sums.
        def term(data: Tree, counts: jax.Array) -> jax.Array:
            at_mode = target.log_likelihood(laplace.centre, data)
            return (target.log_likelihood(z, data) - at_mode) @ counts

        return target.log_prior(z) + rows.sum(term, 256)

    return z, jax.lax.map(gain, z, batch_size=100) + (u**2).sum(axis=1) / 2


def _metropolis(seed: int, target: Target, rows: Rows) -> np.ndarray | None:
    """An independence sampler on all rows, or None if it refuses over a tenth of its proposals."""
    rng, current, kept = np.random.default_rng(seed), 0, []
    z, weights = jax.device_get(_proposals(target, rows, rng.normal(size=(DRAWS, target.dim))))
    for proposal, slack in enumerate(rng.exponential(size=DRAWS)):
        current = proposal if weights[proposal] + slack > weights[current] else current
        kept.append(current)
    return z[kept] if len(set(kept)) > 0.9 * DRAWS else None


def _kept(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    path = ROOT / "results" / "gallery" / f"{name}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.load(path)


def _worst_arm(values: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The largest W2 among arms with light tails (0 if there is none), and the largest KS."""
    light = ~measures.is_heavy_tailed(reference)
    w2 = truth.w2_to_sample(values.astype(float), reference.astype(float))[light].max(initial=0)
    return w2, stats.ks_2samp(values, reference, method="asymp").statistic.max()


def references(name: str) -> dict[tuple[int, int], np.ndarray]:
    example = Example(SAME_POSTERIOR.get(name, name))
    return {
        (n, seed): _kept(f"{example.name}-{n}-{seed}", partial(example.nuts_values, seed, n))
        for n in SIZES
        for seed in range(SEEDS)
    }


def nuts_regret(name: str) -> np.ndarray:
    with counting_warnings([]):
        return _kept(f"{name}-regret", partial(Example(name).regret, "nuts"))


def measure(name: str, sampler: str) -> list[object]:
    example, found, warned = Example(name), {}, []
    for (n, seed), reference in references(name).items():
        with counting_warnings(warned):
            agent, request = example.loaded(sampler, seed, n, SINGLY if sampler == "sgld" else 0)
            values = agent.draw(size=DRAWS, **request)
        found.setdefault(n, []).append(_worst_arm(values, reference))
        print(name, sampler, n, np.round(found[n][-1], 3), len(warned), file=sys.stderr, flush=True)
    medians = [np.median(found[n], axis=0) for n in SIZES]
    with counting_warnings(warned):
        regret = example.regret(sampler)
    print(*warned, sep="\n", file=sys.stderr)
    baseline = nuts_regret(name)
    excess = regret - baseline
    far = abs(excess.mean()) > max(0.1 * baseline.mean(), 2 * stats.sem(excess))
    cells = [
        _marked(f"{w2:.2f} / {ks:.2f}" if w2 else f"heavy / {ks:.2f}", w2 > 0.2 or ks > 0.1)
        for w2, ks in medians
    ]
    return [*cells, f"{baseline.mean():.1f}", _marked(mean_and_error(excess), far), len(warned)]


def _marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed else text


def main() -> None:
    everything = sorted({path.stem for path in (ROOT / "models").glob("*.py")} - ELSEWHERE)
    header = ["Model", "Sampler", *(f"{n:,} rows" for n in SIZES), "NUTS's regret", "Excess"]
    for name in sys.argv[1:] or everything:
        rows = [[f"`{name}`", f"`{x}`", *measure(name, x)] for x in ("sgld", "laplace")]
        publish_rows("fidelity", "gallery", [*header, "Warnings"], rows)
        jax.clear_caches()


if __name__ == "__main__":
    main()
