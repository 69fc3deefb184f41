"""A week of a news site, and each library's way to fill its slates. Each imports its own."""

import time
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

LIVE, CHURN, HOURS, SLATE, TOPICS = 5000, 20, 168, 5, 6
READERS_AN_HOUR = 30
STORIES = LIVE + CHURN * (HOURS - 1)
SPREAD, DROP = 0.7, 0.2


class World:
    """Stories are numbered in the order in which they arrive, and the oldest leave first."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.topics = rng.dirichlet(np.full(TOPICS, 0.3), STORIES)
        self._own = -2.5 + self.topics @ rng.normal(0, 0.5, TOPICS) + rng.normal(0, SPREAD, STORIES)
        self._match = rng.uniform(0.3, 1.2, TOPICS)
        self.readers = rng.normal(size=(HOURS, READERS_AN_HOUR, TOPICS))
        self.luck = rng.random((HOURS, READERS_AN_HOUR, SLATE))

    def odds(self, reader: np.ndarray, stories: Any) -> np.ndarray:
        return self._own[stories] + self.topics[stories] @ (self._match * reader)


def _rates(odds: np.ndarray) -> np.ndarray:
    return special.expit(odds - DROP * np.arange(SLATE))


class Week(NamedTuple):
    """By hour: the expected clicks lost, all CPU seconds, and those of each decision."""

    regret: np.ndarray
    seconds: np.ndarray
    waits: np.ndarray


def play(player: Any, world: World, hours: int = HOURS) -> Week:
    week = Week(np.zeros(hours), np.zeros(hours), np.zeros((hours, READERS_AN_HOUR)))
    for hour in range(hours):
        live, began = range(CHURN * hour, CHURN * hour + LIVE), time.process_time()
        if hour:
            player.replace(range(live.start - CHURN, live.start), live[-CHURN:])
        week.seconds[hour] = time.process_time() - began
        for number, reader in enumerate(world.readers[hour]):
            began = time.process_time()
            slate = player.decide(reader, live)
            week.waits[hour, number] = time.process_time() - began
            assert len(set(slate)) == SLATE and all(story in live for story in slate)
            rates = _rates(world.odds(reader, slate))
            best = -np.sort(-world.odds(reader, slice(live.start, live.stop)))[:SLATE]
            week.regret[hour] += (_rates(best) - rates).sum()
            clicks, began = (world.luck[hour, number] < rates).astype(int), time.process_time()
            player.learn(reader, slate, clicks)
            week.seconds[hour] += time.process_time() - began + week.waits[hour, number]
    return week


class Ours:
    def __init__(self, world: World, item_temperature: float = 1.0) -> None:
        import ppl_bandits as pb
        from models import news

        self.topics = world.topics
        sampler = pb.samplers.SGLD(item_temperature=item_temperature)
        params = {"topics": self.topics[:LIVE]}
        self.agent = pb.Agent(news.model, LIVE, arm_params=params, sampler=sampler, seed=0)
        self.agent.warm_up(world.readers[0, 0])

    def replace(self, leaving: range, arriving: range) -> None:
        for story in leaving:
            self.agent.remove_arm(story, forget=True)
        self.agent.add_arms(arriving, topics=self.topics[arriving])

    def decide(self, reader: np.ndarray, live: range) -> list[int]:
        self.decision = self.agent.decide(reader, k=SLATE)
        return list(self.decision.arms)

    def learn(self, reader: np.ndarray, slate: list[int], clicks: np.ndarray) -> None:
        for story, click in zip(slate, clicks.tolist(), strict=True):
            self.agent.report(self.decision.id, click, arm=story)


class BayesianBandits:
    """Thompson sampling from one sparse logistic model, called with a design matrix.

    That is quicker than its agents, which have an object for each arm. The columns are scaled to
    give our model's priors, and it is told the stories' true spread. An update factorises the
    whole precision, so rows wait until they are a twentieth of all, as ours do, or for the hour.
    """

    def __init__(self, world: World) -> None:
        import bayesianbandits as bb

        self.topics = world.topics
        self.learner = bb.BayesianGLM(alpha=1.0, sparse=True, random_state=0)
        self.waiting: list[tuple[sparse.csc_array, np.ndarray]] = []
        self.slates = 0

    def replace(self, leaving: range, arriving: range) -> None:
        self._update()

    def _update(self) -> None:
        if self.waiting:
            designs, clicks = zip(*self.waiting, strict=True)
            self.learner.partial_fit(sparse.vstack(designs, "csc"), np.concatenate(clicks))
            self.waiting = []

    def _design(self, reader: np.ndarray, stories: np.ndarray, positions: Any) -> sparse.csc_array:
        topics, ones = self.topics[stories], np.ones(len(stories))
        shared = np.column_stack(
            [2.7 * ones, 0.5 * positions * ones, 0.5 * topics, topics * reader]
        )
        places = np.arange(len(stories)), stories
        own = sparse.csc_array((SPREAD * ones, places), (len(stories), STORIES))
        return sparse.hstack([own, sparse.csc_array(shared)], "csc")

    def decide(self, reader: np.ndarray, live: range) -> list[int]:
        stories = np.arange(live.start, live.stop)
        values = self.learner.sample(self._design(reader, stories, 0)).ravel()
        return stories[np.argsort(-values)[:SLATE]].tolist()

    def learn(self, reader: np.ndarray, slate: list[int], clicks: np.ndarray) -> None:
        self.waiting.append((self._design(reader, np.array(slate), np.arange(SLATE)), clicks))
        self.slates += 1
        if 20 * len(self.waiting) >= self.slates:
            self._update()


class VowpalWabbit:
    """A slate is drawn from its softmax without replacement. Each story is parsed only once."""

    def __init__(self, world: World, options: str = "--lambda 512 -l 0.05") -> None:
        import vowpalwabbit

        self.topics, self.rng = world.topics, np.random.default_rng(0)
        self.workspace = vowpalwabbit.Workspace(
            f"--cb_explore_adf --softmax -q RT -b 20 {options}", quiet=True
        )
        self.parsed: dict[int, Any] = {}
        self.replace(range(0), range(LIVE))

    def _story(self, story: int) -> str:
        return f"|T {_numbered(self.topics[story])} |I s{story}"

    def replace(self, leaving: range, arriving: range) -> None:
        for story in leaving:
            del self.parsed[story]
        self.parsed |= {story: self.workspace.example(self._story(story)) for story in arriving}

    def decide(self, reader: np.ndarray, live: range) -> list[int]:
        shared = self.workspace.example(f"shared |R {_numbered(reader)} |P p0")
        chances = np.array(self.workspace.predict([shared, *self.parsed.values()]))
        scores = np.log(chances + 1e-38) + self.rng.gumbel(size=LIVE)
        return (live.start + np.argsort(-scores)[:SLATE]).tolist()

    def learn(self, reader: np.ndarray, slate: list[int], clicks: np.ndarray) -> None:
        # With a chance of 1 this is plain regression, which inverse chances would only make noisy.
        for position, (story, click) in enumerate(zip(slate, clicks.tolist(), strict=True)):
            shared = f"shared |R {_numbered(reader)} |P p{position}"
            self.workspace.learn([shared, f"0:{-click}:1 {self._story(story)}"])


def _numbered(features: np.ndarray) -> str:
    return " ".join(f"f{i}:{x:.5g}" for i, x in enumerate(features.tolist()))


class Uniform:
    def __init__(self, world: World) -> None:
        self.rng = np.random.default_rng(0)

    def replace(self, leaving: range, arriving: range) -> None:
        pass

    def decide(self, reader: np.ndarray, live: range) -> list[int]:
        return (live.start + self.rng.choice(LIVE, SLATE, replace=False)).tolist()

    def learn(self, reader: np.ndarray, slate: list[int], clicks: np.ndarray) -> None:
        pass
