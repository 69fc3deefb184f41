"""Each library's live round behind one interface. Each imports its library only when it is made."""

from typing import Any

import numpy as np


class Ours:
    def __init__(
        self, arms: int, seed: int, sampler: str = "sgld", contextual: bool = True
    ) -> None:
        import ppl_bandits as pb
        from benchmarks import truth

        model = truth.logistic if contextual else pb.families.Bernoulli()
        self.agent = pb.Agent(model, arms, sampler=sampler, seed=seed)
        self.select, self.update = self.agent.select, self.agent.update
        self.warm_up = self.agent.warm_up

    def load(self, arms: np.ndarray, rewards: np.ndarray, x: np.ndarray) -> None:
        self.agent.update_batch(arms, rewards, x)

    def draws(self, x: Any, size: int) -> np.ndarray:
        return self.agent.draw(x, size=size, seed=0)


class BayesianBandits:
    """One Laplace iteration an update, which its documentation advises for online learning."""

    def __init__(self, arms: int, seed: int) -> None:
        import bayesianbandits as bb

        def learner() -> Any:
            return bb.BayesianGLM(alpha=1.0, approximator=bb.LaplaceApproximator(n_iter=1))

        self.arms = [bb.Arm(arm, learner=learner()) for arm in range(arms)]
        self.agent = bb.ContextualAgent(self.arms, bb.ThompsonSampling(), random_seed=seed)

    def select(self, x: np.ndarray) -> int:
        return self.agent.pull(x[None])[0]

    def update(self, arm: int, reward: float, x: np.ndarray) -> None:
        self.agent.update(x[None], np.array([reward]))

    def load(self, arms: np.ndarray, rewards: np.ndarray, x: np.ndarray) -> None:
        for arm, own in enumerate(self.arms):
            rows = np.flatnonzero(arms == arm)
            for part in np.array_split(rows, -(-len(rows) // 100)):
                own.update(x[part], rewards[part])

    def draws(self, x: np.ndarray, size: int) -> np.ndarray:
        return np.hstack([arm.sample(x[None], size=size).reshape(-1, 1) for arm in self.arms])


class VowpalWabbit:
    """Epsilon-greedy on a linear model of the cost, with the defaults of its Python tutorial."""

    def __init__(self, arms: int, seed: int) -> None:
        import vowpalwabbit

        self.workspace = vowpalwabbit.Workspace(f"--cb_explore {arms}", quiet=True)
        self.rng = np.random.default_rng(seed)

    def described(self, x: np.ndarray) -> str:
        return "| " + " ".join([f"f{i}:{v:.5g}" for i, v in enumerate(x.tolist())])

    def select(self, x: np.ndarray) -> int:
        self.features = self.described(x)
        chances, luck, arm = self.workspace.predict(self.features), self.rng.random(), 0
        while (luck := luck - chances[arm]) > 0 and arm < len(chances) - 1:
            arm += 1
        self.chance = chances[arm]
        return arm

    def update(self, arm: int, reward: float, x: np.ndarray) -> None:
        self.workspace.learn(f"{arm + 1}:{-reward}:{self.chance} {self.features}")

    def load(self, arms: np.ndarray, rewards: np.ndarray, x: np.ndarray) -> None:
        self.chance = 1 / (arms.max() + 1)
        for arm, reward, row in zip(arms, rewards, x, strict=True):
            self.features = self.described(row)
            self.update(arm, reward, row)


class MABWiser:
    def __init__(self, arms: int, seed: int) -> None:
        from mabwiser.mab import MAB, LearningPolicy

        self.mab = MAB(list(range(arms)), LearningPolicy.ThompsonSampling(), seed=seed)
        self.mab.fit([], [])

    def select(self, x: None) -> int:
        return self.mab.predict()

    def update(self, arm: int, reward: float, x: None) -> None:
        self.mab.partial_fit([arm], [reward])

    def draws(self, x: None, size: int) -> np.ndarray:
        return np.array([list(self.mab.predict_expectations().values()) for _ in range(size)])
