"""A bandit that is used one call at a time. Its methods are in `methods`, by subject."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import Any

from ppl_bandits.agent import by_id, precision
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.methods.arms import ArmMethods
from ppl_bandits.agent.methods.by_id import ByIdMethods
from ppl_bandits.agent.methods.deciding import DecidingMethods
from ppl_bandits.agent.methods.learning import LearningMethods
from ppl_bandits.agent.methods.looking import LookingMethods
from ppl_bandits.agent.methods.saving import SavingMethods
from ppl_bandits.agent.setup import Setup, configure
from ppl_bandits.data.arms import Arms, Label
from ppl_bandits.data.categories import read as read_categories
from ppl_bandits.storage.ledger import Contents


class Agent(
    ByIdMethods, DecidingMethods, LearningMethods, ArmMethods, LookingMethods, SavingMethods
):
    """A bandit built from a NumPyro model of the reward.

    By default it does Thompson sampling (Thompson 1933) from a weighted pool of Langevin chains.
    Threads may share an agent. A decision reads the latest finished update, and does not wait for
    another thread's update, read-only method or save.

    Parameters
    ----------
    model
        A NumPyro function with an argument `reward`, or a member of `pb.families`.
    arms
        A list of labels (strings or integers), or a count.
    sampler
        A name such as "sgld", "nuts" or "exact", a sampler object, or a NumPyro kernel class.
    policy
        A name such as "thompson", "ucb" or "uniform", or a policy object.
    arm_params
        Further arguments of the model, each with one entry for each arm.
    example
        One row, such as `{"reward": {"bought": 1, "amount": 9.5}}`, for shapes that are needed
        before any data show them.
    floor
        The least chance of being served that every candidate has.
    forget
        For a world that changes: "auto", or a rule from `pb.forgetting`.
    categories
        The columns of the contexts that hold text. Each has a list of its levels, or a number that
        gives room for levels as they come. The model gets integer codes, and their numbers in its
        argument `levels`. A last level stands for every other value and for missing ones.
    require
        The name of a boolean deterministic site. Each decision is among the arms for which it
        holds under that decision's draw.
    timeout
        The seconds for which a decision from `decide` waits for its reward.
    default_reward
        What is learnt from a decision that times out. If it is None, nothing is. Otherwise a
        decision that still waits counts as this reward too, with a weight that grows with its age.
    max_waiting, max_log
        The most decisions that may wait for a reward, and that `log` keeps. Past either number,
        the oldest goes first. The log of a stored agent keeps all.
    storage, name
        The path of an SQLite file, or a PostgreSQL URL. The agent of this name is created there,
        or resumed if it exists. Every call that changes it is committed before it returns, and any
        number of processes may open it.
    seed
        Makes every decision repeatable.

    Examples
    --------
    >>> def clicks(reward):
    ...     rate = numpyro.sample("rate", dist.Beta(1, 1))
    ...     numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)
    >>> agent = pb.Agent(clicks, ["red", "blue"], seed=0)
    >>> arm = agent.select()
    >>> agent.update(arm, 1)
    >>> agent
    <Agent with 2 arms and 1 observations>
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
        floor: float = 0.0,
        forget: Any = None,
        categories: Mapping[str, Any] | None = None,
        require: str | None = None,
        timeout: float | timedelta | None = None,
        default_reward: Any = None,
        max_waiting: int = 1_000_000,
        max_log: int = 1_000_000,
        storage: str | PathLike[str] | None = None,
        name: str = "default",
        seed: int | None = None,
    ) -> None:
        levels = read_categories(categories)
        terms = by_id.read_terms(timeout, default_reward, max_waiting, max_log)
        options = {"forget": forget, "categories": levels, "require": require, "terms": terms}
        setup = configure(model, Arms(arms), arm_params, sampler, policy, floor, **options)

        def start(setup: Setup, seed: int | None) -> Experiment:
            blank = Experiment.start(setup, example or {}, seed, levels)
            return precision.attempt(Experiment.ready_if_shown, blank)

        if storage is None:
            self.__setstate__((start(setup, seed), Contents()))
        else:
            # SQLAlchemy takes a while to import.
            from ppl_bandits.agent.stored import opening

            self._begin(*opening.opened(storage, name, model, setup, start, seed))

    def __repr__(self) -> str:
        now = self._now
        bandit = now.matured or now.bandit
        total = int(bandit.history.pulls[now.setup.arms.occupied].sum()) if bandit else 0
        total += now.young.count_settled() if now.young else 0
        return f"<Agent with {len(self.arms)} arms and {total} observations>"
