"""A bandit that is used one call at a time."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ppl_bandits import _options
from ppl_bandits._numerics import Tree
from ppl_bandits.agent import health, inputs, learning, looking, programs
from ppl_bandits.agent.arms import Arms, Label, as_list
from ppl_bandits.agent.core import FATAL
from ppl_bandits.agent.setup import Bandit, configure
from ppl_bandits.agent.streams import Stream
from ppl_bandits.model.contract import ShapeError
from ppl_bandits.model.rows import MAX_ROWS

if TYPE_CHECKING:
    import xarray

_PROBED_ROWS = 256


class Agent:
    """A bandit built from a NumPyro model of the reward.

    Parameters
    ----------
    model
        A NumPyro function with an argument `reward`, or a member of `pb.families`.
    arms
        A list of labels (strings or integers), or a count.
    sampler
        A name such as "sgld", "nuts" or "exact", a sampler object, or a NumPyro kernel class.
    policy
        "thompson", "ucb", "uniform", or a policy object.
    arm_params
        Further arguments of the model, each with one entry for each arm.
    example
        One row, such as `{"reward": {"bought": 1, "amount": 9.5}}`, for shapes that are needed
        before any data show them.
    seed
        Makes every decision repeatable.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        arms: int | Iterable[Label],
        *,
        sampler: Any = "sgld",
        policy: Any = "thompson",
        arm_params: Mapping[str, Any] | None = None,
        example: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self._arms = Arms(arms)
        self._setup = configure(model, self._arms, arm_params, sampler, policy)
        self._example = inputs.read_example(self._setup.model, example or {})
        self._acting, self._looking = Stream.spawn(seed, 2)
        self._bandit: Bandit | None = None
        self._size = self._total = 0
        self._warned = np.zeros(len(self._arms), np.int32)
        if {"context", "arm_context"} & set(self._setup.model.data_arguments) <= set(self._example):
            # With no example the reward's shape is a guess, and the first update may correct it.
            with contextlib.suppress(*(() if "reward" in self._example else (ShapeError,))):
                self._bandit = self._bound({})

    def __repr__(self) -> str:
        return f"<Agent with {len(self._arms)} arms and {self._total} observations>"

    @property
    def arms(self) -> list[Label]:
        """The labels, in the order that `draw` and `arm_params` use."""
        return list(self._arms.labels)

    def select(
        self, context: Any = None, *, arm_context: Any = None, among: Iterable[Label] | None = None
    ) -> Label:
        """Choose an arm, from `among` if that is given.

        `arm_context` has one entry for each candidate: each of `among`, or else each arm.
        """
        candidates = self._arms.candidates(among)
        bandit, request = self._read_request(context, arm_context, candidates)
        eligible = np.zeros(len(self._arms), bool)
        eligible[candidates] = True
        state, result = programs.decide(
            bandit.core,
            self._acting.key,
            bandit.state,
            bandit.targets,
            bandit.history,
            request,
            eligible,
        )
        result = np.asarray(result)
        if (news := result[:-1] & ~self._warned).any():
            health.report(news, self._arms)
            self._warned |= news & ~FATAL
        self._bandit = bandit._replace(state=state)
        self._acting.advance()
        return self._arms.labels[result[-1]]

    def update(
        self, arm: Label, reward: Any, context: Any = None, *, arm_context: Any = None
    ) -> None:
        """Learn from one outcome. `arm_context` is that of `arm` alone."""
        data = inputs.gather(
            self._setup.model, reward=reward, context=context, arm_context=arm_context
        )
        self._learn(self._arms.indices(as_list([arm])), inputs.one_row(data), np.ones(1, np.int32))

    def update_batch(
        self,
        arms: Iterable[Label],
        rewards: Any,
        contexts: Any = None,
        *,
        arm_context: Any = None,
        counts: Any = None,
    ) -> None:
        """Learn from many outcomes, all or none. A row with a count stands for that many."""
        indices = self._arms.indices(as_list(arms), in_rows=True)
        data = inputs.gather(
            self._setup.model, reward=rewards, context=contexts, arm_context=arm_context
        )
        for name, value in data.items():
            inputs.check_length(name, value, len(indices), "entry of arms")
        if len(indices):
            self._learn(indices, data, inputs.as_counts(counts, len(indices)))

    def draw(
        self,
        context: Any = None,
        *,
        arm_context: Any = None,
        size: int = 1,
        seed: int | None = None,
    ) -> np.ndarray:
        """Successive draws of the arms' values, made as `select` makes them: an array (size, arms).

        Like `posterior`, it changes no later decision, and repeats itself only given a `seed`.
        """
        size = _options.whole_number("size", size)
        bandit, request = self._read_request(context, arm_context, self._arms.candidates(None))
        drawn = looking.successive_draws(bandit, self._look(seed), request, size)
        health.report(np.bitwise_or.reduce(drawn.faults), self._arms)
        self._bandit = bandit
        return drawn.values

    def posterior(
        self, draws: int = 1000, chains: int = 4, *, seed: int | None = None
    ) -> "xarray.DataTree":
        """Draws of the model's parameters for ArviZ, with the arms' labels as coordinates."""
        draws = _options.whole_number("draws", draws)
        chains = _options.whole_number("chains", chains)
        if self._bandit is None:
            raise ValueError(
                "The model's shapes are not known yet. Call select or update first, "
                "or give the agent an example."
            )
        return looking.posterior_tree(self._setup, self._bandit, self._look(seed), draws, chains)

    def _snapshot(self, seen: dict[str, Tree]) -> tuple[Any, Bandit]:
        return self._setup, self._bound(seen)

    def _look(self, seed: int | None) -> Stream:
        return self._looking if seed is None else Stream.spawn(seed, 1)[0]

    def _bound(self, seen: dict[str, Tree]) -> Bandit:
        """The bandit, started with the shapes of `seen` if none are settled yet."""
        bandit = self._bandit
        if bandit is not None and (self._size or "reward" in self._example or "reward" not in seen):
            return bandit
        if bandit is not None:
            # The first real rows probe the model again, and settle the reward's shape.
            inputs.check_contexts(seen, bandit.core.density.row)
        if set(self._example) - set(seen) or "reward" in self._example:
            seen = jax.tree.map(itemgetter(slice(1)), seen) | self._example
        seen = jax.tree.map(itemgetter(slice(_PROBED_ROWS)), seen)
        if "reward" not in self._example:
            self._setup.refuse_needless_array(seen)
        core, targets = self._setup.describe(seen)
        if bandit is not None and bandit.core == core:
            return bandit
        return self._setup.begin(self._acting.first_key, core, targets)

    def _read_request(
        self, context: Any, arm_context: Any, candidates: np.ndarray
    ) -> tuple[Bandit, Tree]:
        given = inputs.gather(self._setup.model, context=context, arm_context=arm_context)
        seen = inputs.first_rows(given, len(candidates))
        bandit = self._bandit or self._bound(seen)
        every_candidate = {k: v for k, v in given.items() if k == "arm_context"}
        request = inputs.check_contexts(seen | every_candidate, bandit.core.density.row)
        # An arm that is no candidate borrows the first one's features; its value is not used.
        spread = np.zeros(len(self._arms), int)
        spread[candidates] = np.arange(len(candidates))
        picks = {"context": 0, "arm_context": spread}
        return bandit, {k: jax.tree.map(itemgetter(picks[k]), v) for k, v in request.items()}

    def _learn(self, arms: np.ndarray, data: dict[str, Tree], counts: np.ndarray) -> None:
        total = self._total + int(counts.sum(dtype=np.int64))
        if total > MAX_ROWS:
            raise ValueError(f"An agent holds at most {MAX_ROWS:,} observations, not {total:,}.")
        bandit = self._bound(data)
        rows = learning.checked_rows(bandit, arms, data)
        if not counts.all():
            arms, rows, counts = jax.tree.map(itemgetter(counts > 0), (arms, rows, counts))

        before = learning.with_room(bandit.history, bandit.core.density.row, self._size + len(arms))
        after = before
        try:
            for after in learning.recorded(bandit, before, arms, rows, counts):  # noqa: B007
                pass
            chains = programs.observe(
                bandit.core,
                self._acting.key,
                bandit.state[0],
                bandit.targets,
                after.store,
                (before.store.sizes, before.store.totals),
            )
        except BaseException:
            # Such as an interrupt while compiling. The rows went past the old end, so it is intact.
            self._bandit = bandit._replace(
                history=programs.with_buffers(before, programs.buffers_of(after))
            )
            raise
        self._bandit = bandit._replace(state=(chains, bandit.state[1]), history=after)
        self._size, self._total = self._size + len(arms), total
        self._acting.advance()


def require_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise TypeError(f"Expected a pb.Agent, as in pb.Agent(model, arms), not {agent!r}.")
