"""The tuner inside scikit-learn and Optuna."""

import pickle
import subprocess
import sys

import numpy as np
import optuna
import pytest
from optuna.testing.pytest_samplers import BasicSamplerTestCase, SingleOnlySamplerTestCase
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from ppl_bandits.tuning import BanditSearchCV, OptunaSampler

X, Y = load_iris(return_X_y=True)
optuna.logging.set_verbosity(optuna.logging.ERROR)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "space"),
    [
        (GaussianNB(), {"var_smoothing": [1e-9, 1e-6]}),
        (DecisionTreeRegressor(random_state=0), {"max_depth": [5, 9]}),
    ],
)
def test_scikit_learns_estimator_checks(estimator, space):
    search = BanditSearchCV(estimator, space, budget=2, cv=2, error_score="raise")
    checks = check_estimator(search, on_fail=None)
    assert [(x["check_name"], x["exception"]) for x in checks if x["status"] == "failed"] == []
    assert sum(x["status"] == "passed" for x in checks) > 40


def test_it_works_on_and_in_a_pipeline_with_fresh_splits():
    inner = make_pipeline(StandardScaler(), KNeighborsClassifier())
    space = {"kneighborsclassifier__n_neighbors": [5, 95]}
    outer = make_pipeline(StandardScaler(), BanditSearchCV(inner, space, budget=10, random_state=0))
    assert pickle.loads(pickle.dumps(outer.fit(X, Y))).score(X, Y) > 0.9
    search, results = outer[-1], outer[-1].cv_results_
    own = results["mean_test_score"][results["rank_test_score"] == 1]
    assert search.best_params_ == {"kneighborsclassifier__n_neighbors": 5}
    assert own.std() > 0 and search.best_score_ == pytest.approx(own.mean())


def test_it_picks_by_pooled_evidence_and_not_by_the_luckiest_split():
    # Guessing at random averages 0.5 with luck up to 1, where guessing "a" is always 0.6 right.
    y = np.array([0, 0, 0, 1, 1] * 2)
    space = {"strategy": ["uniform", "most_frequent"]}
    np.random.seed(0)
    search = BanditSearchCV(DummyClassifier(), space, budget=60, cv=2, random_state=0).fit(
        X[:10], y
    )
    results = search.cv_results_
    assert results["params"][results["mean_test_score"].argmax()] == {"strategy": "uniform"}
    assert search.best_params_ == {"strategy": "most_frequent"}


def test_failed_fits_groups_and_several_metrics():
    options = {"budget": 6, "cv": GroupKFold(2), "scoring": ["accuracy", "f1_macro"]}
    search = BanditSearchCV(
        KNeighborsClassifier(), {"n_neighbors": [-1, 3]}, **options, refit="f1_macro"
    )
    with pytest.warns(FitFailedWarning):
        search.fit(X, Y, groups=np.arange(150) % 2)
    assert search.best_params_ == {"n_neighbors": 3}
    assert search.best_score_ == pytest.approx(search.cv_results_["mean_test_f1_macro"][0])
    assert search.result_.configs["status"].tolist() == ["ok", "failed"]


def objective_with(rng):
    def objective(trial):
        kind = trial.suggest_categorical("kind", ["smooth", "steps", "broken"])
        if kind == "broken":
            raise ZeroDivisionError
        x = trial.suggest_float("x", 0, 1) if kind == "smooth" else trial.suggest_int("n", 1, 9)
        return x + 0.3 * rng.normal()

    return objective


def test_an_optuna_study_repeats_configurations_and_pools_them():
    pooled, luckiest = [], []
    for seed in range(12):
        study = optuna.create_study(sampler=OptunaSampler(100, seed=seed))
        objective = objective_with(np.random.default_rng(seed))
        study.optimize(objective, 50, catch=ZeroDivisionError)
        study = pickle.loads(pickle.dumps(study))
        study.optimize(objective, 50, catch=ZeroDivisionError)
        found = study.sampler.recommend(study)
        own = [trial.value for trial in study.trials if trial.params == found.best_config]
        assert found.best_score == pytest.approx(np.mean(own)) and len(found.history) == 100
        pooled.append(found.best_config["x"])
        luckiest.append(study.best_value)
    # Even the best of 15 blind draws averages 1/16, and a lucky score is far below any mean.
    assert np.mean(pooled) < 1 / 16 + 4.4 * stats.sem(pooled) < 0.3
    assert max(luckiest) < 0


def test_optuna_threads_and_a_study_of_two_objectives():
    study = optuna.create_study(direction="maximize", sampler=OptunaSampler(40, seed=0))
    study.optimize(lambda trial: trial.suggest_int("n", 1, 3), 40, n_jobs=3)
    assert study.sampler.recommend(study).best_config == {"n": 3}
    study = optuna.create_study(directions=["maximize"] * 2, sampler=OptunaSampler(9))
    with pytest.raises(ValueError, match="one objective"):
        study.optimize(lambda trial: (1, 2), 1)


def test_the_extras_are_optional():
    script = """
import sys, pytest
sys.modules.update(sklearn=None, optuna=None)
import ppl_bandits as pb
assert pb.tuning.maximize(lambda c: c["x"], {"x": [1, 2]}, budget=9).best_config == {"x": 2}
pytest.raises(ImportError, getattr, pb.tuning, "BanditSearchCV").match("sklearn")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class TestOptunasOwnChecks(BasicSamplerTestCase, SingleOnlySamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: OptunaSampler(20, seed=0)


def maximized(objective, trials, sampler=None, **options):
    sampler = sampler or OptunaSampler(trials, seed=0)
    study = optuna.create_study(direction="maximize", sampler=sampler, **options)
    study.optimize(objective, trials)
    return study


def test_a_configuration_that_broke_a_constraint_is_not_recommended():
    rng = np.random.default_rng(0)

    def objective(trial):
        x = trial.suggest_int("x", 0, 9)
        # The highest feasible one breaks it only now and then.
        trial.set_constraint("memory", x - 6 + (x == 6) * (trial.number % 3 == 2))
        return x + rng.normal(0, 0.1)

    study = maximized(objective, 80)
    assert study.sampler.recommend(study).best_config == {"x": 5}


def test_pruned_repeats_are_low_scores_and_not_failures():
    found = []
    for seed in range(20):
        rng = np.random.default_rng(seed)

        def objective(trial, rng=rng):
            score = -((trial.suggest_float("x", 0, 1) - 0.7) ** 2) + rng.normal(0, 0.03)
            for step in range(3):
                trial.report(score + rng.normal(0, 0.03), step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return score

        sampler, pruner = OptunaSampler(60, seed=seed), optuna.pruners.MedianPruner()
        study = maximized(objective, 60, sampler, pruner=pruner)
        found.append(sampler.recommend(study).best_config["x"])
    # One at random would be off by 0.29 on average.
    assert np.mean(abs(np.array(found) - 0.7)) < 0.12


@pytest.mark.parametrize(
    ("changed", "allowed"),
    [((0, 10, 2), lambda x: x % 2 == 0), ((4, 8, None), lambda x: 4 <= x <= 8)],
)
def test_a_study_goes_on_in_todays_space(changed, allowed):
    rng = np.random.default_rng(0)

    def within(low, high, step):
        return lambda trial: rng.normal(-trial.suggest_float("x", low, high, step=step), 0.1)

    study = maximized(within(0, 10, None), 30)
    study.optimize(within(*changed), 30)
    assert all(allowed(trial.params["x"]) for trial in study.trials[30:])
    best = study.sampler.recommend(study).best_config["x"]
    assert allowed(best) and best < changed[0] + 1


def test_two_studies_of_one_name_have_separate_histories():
    sampler = OptunaSampler(20, seed=0)
    studies = [
        maximized(lambda trial, k=k: k * trial.suggest_int("x", 0, 3), 20, sampler, study_name="a")
        for k in (1, -1)
    ]
    assert [sampler.recommend(study).best_config["x"] for study in studies] == [3, 0]


def test_spaces_may_be_given_as_scikit_learn_takes_them():
    class Odd:
        def rvs(self, random_state):
            return 2 * random_state.randint(3) + 1

    spaces = [
        {"n_neighbors": Odd(), "weights": ("uniform", "distance")},
        {"n_neighbors": np.array([99]), "p": stats.randint(1, 3)},
    ]
    search = BanditSearchCV(KNeighborsClassifier(), spaces, budget=25, random_state=0)
    tried = search.fit(*load_iris(return_X_y=True)).cv_results_["params"]
    assert {frozenset(config) for config in tried} == set(map(frozenset, spaces))
    assert search.best_params_["n_neighbors"] in (1, 3, 5)
    assert len(search.result_.configs) <= 8


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize("storage", [None, "sqlite://"])
@pytest.mark.parametrize(
    "choices", [[[8], [8, 8], [8, 8, 8]], [{"depth": 1}, None, {"depth": [2, 3]}]], ids=str
)
def test_an_optuna_choice_may_be_a_list_or_a_dict(choices, storage):
    rng = np.random.default_rng(0)

    def objective(trial):
        layers = trial.suggest_categorical("layers", choices)
        return choices.index(layers) + trial.suggest_int("x", 0, 1) + rng.normal(0, 0.1)

    study = maximized(objective, 30, storage=storage)
    found = study.sampler.recommend(study)
    assert found.best_config == {"layers": choices[-1], "x": 1}
    assert len(found.configs) == len({repr(trial.params) for trial in study.trials})
