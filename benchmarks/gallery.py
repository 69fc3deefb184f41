"""The default sampler and Laplace against NUTS, on the gallery's small models.

python -m benchmarks.gallery [MODEL ...]
"""

import sys
from functools import cache
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
from scipy import stats

import ppl_bandits as pb
from benchmarks import truth
from benchmarks.report import counting_warnings, publish_rows
from ppl_bandits._utils._numerics import Tree
from ppl_bandits._utils._streams import Stream
from ppl_bandits.agent.access import snapshot_at
from ppl_bandits.cli import model_file
from ppl_bandits.data.arms import Arms
from ppl_bandits.diagnostics import measures, nuts
from ppl_bandits.diagnostics.reference import posteriors
from ppl_bandits.simulation.simulate import fit_together

MODELS = ["clicks", "counts", "log_concave", "outliers", "ratings", "recommender", "revenue"]
MODELS += ["waiting_times", "hierarchical_clicks", "hierarchical_clicks_centred"]
MODELS += ["hierarchical_scores"]
ROOT = Path(__file__).parents[1]
SIZES, DRAWS, SINGLY, SEED = (20, 3000), 5000, 200, 0
# NUTS diverges in a centred hierarchy's funnel. The other form has the same posterior of values.
SAME_POSTERIOR = {"hierarchical_clicks_centred": "hierarchical_clicks"}


class Example:
    def __init__(self, name: str) -> None:
        self.name, self.file = name, model_file.load(ROOT / "models" / f"{name}.py")
        self.n_arms = len(Arms(self.file.arms))
        self._play = jax.jit(self._rounds)

    def agent(self, sampler: str) -> pb.Agent:
        model, arms, settings, _ = self.file
        return pb.Agent(model, arms, sampler=sampler, seed=SEED, **settings)

    def _rounds(self, arms: jax.Array) -> Tree:
        env, keys = self.file.env, jax.random.split(jax.random.key(SEED), (len(arms) + 1, 2))
        world = env.init(keys[0, 0])

        def one(key: jax.Array, arm: jax.Array) -> Tree:
            now = env.round(key[0], world, 0)
            return now, env.reward(key[1], world, now, arm)

        return jax.vmap(one)(keys[1:], arms)

    def loaded(self, sampler: str, size: int, singly: int) -> tuple[pb.Agent, dict]:
        """An agent whose first arm has had 99% of `size` rounds, and a request that is new."""
        shares = [0.99] + [0.01 / (self.n_arms - 1)] * (self.n_arms - 1)
        arms = np.random.default_rng(SEED).choice(self.n_arms, SIZES[-1] + 1, p=shares)
        now, rewards = jax.device_get(self._play(arms))
        agent = self.agent(sampler)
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

    def nuts_values(self, size: int) -> np.ndarray:
        agent, request = self.loaded("sgld-paper", size, singly=0)
        setup, bandit, request = snapshot_at(agent, *map(request.get, ("context", "arm_context")))
        if self.name == "hierarchical_scores":
            data, _ = bandit.history.take(slice(size))
            return truth.normal_hierarchy_gains(SEED, data["arm"], data["reward"], DRAWS)
        stream, z = Stream.spawn(SEED, 1)[0], []
        for target, rows in posteriors(setup, bandit):
            found = nuts.checked_draws(stream, target, rows, DRAWS // nuts.CHAINS)
            z.append(found.z.reshape(DRAWS, -1))
            for doubt in found.doubts():
                print(f"NUTS on {self.name}, {size} rows: {doubt}", file=sys.stderr)
        return bandit.evaluator.values_of_many(np.stack(z, axis=1), request)


def _worst_arm(values: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The largest W2 among arms with light tails (0 if there is none), and the largest KS."""
    light = ~measures.is_heavy_tailed(reference)
    w2 = truth.w2_to_sample(values.astype(float), reference.astype(float))[light].max(initial=0)
    return w2, stats.ks_2samp(values, reference, method="asymp").statistic.max()


@cache
def _reference(name: str, size: int) -> np.ndarray:
    return Example(name).nuts_values(size)


def measure(name: str, sampler: str) -> list[object]:
    example, cells, warned = Example(name), [], []
    for size in SIZES:
        with counting_warnings(warned):
            agent, request = example.loaded(sampler, size, SINGLY if sampler == "sgld" else 0)
            values = agent.draw(size=DRAWS, **request)
        w2, ks = _worst_arm(values, _reference(SAME_POSTERIOR.get(name, name), size))
        text = f"{w2:.2f} / {ks:.2f}" if w2 else f"heavy / {ks:.2f}"
        cells.append(f"**{text}**" if w2 > 0.2 or ks > 0.1 else text)
    print(*warned, sep="\n", file=sys.stderr)
    return [*cells, len(warned)]


def main() -> None:
    header = ["Model", "Sampler", *(f"{n:,} rows" for n in SIZES), "Warnings"]
    for name in sys.argv[1:] or MODELS:
        rows = [[f"`{name}`", f"`{x}`", *measure(name, x)] for x in ("sgld", "laplace")]
        publish_rows("fidelity", "gallery", header, rows)
        jax.clear_caches()


if __name__ == "__main__":
    main()
