"""A model may read variables from outside itself, which its user edits between runs."""

import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.model import contract
from tests.checks import assert_follows

SETTINGS = {}


@pytest.fixture(autouse=True)
def usual_settings():
    SETTINGS.update(centre=0.0, sds=np.ones(2), law=dist.Normal, power=1, size=1, price=1.0)


def model(reward):
    prior = dist.Normal(SETTINGS["centre"], SETTINGS["sds"][0]).expand([SETTINGS["size"]])
    mean = numpyro.sample("mean", prior.to_event(1))[0]
    numpyro.deterministic("value", SETTINGS["price"] * mean)
    numpyro.sample("reward", SETTINGS["law"](mean ** SETTINGS["power"], 1), obs=reward)


def density_now():
    return pb.Agent(model, 1)._now.running.model.density


def test_a_new_agent_has_the_prior_as_it_now_is():
    for centre in (0.0, 100.0, 0.0):
        SETTINGS["centre"] = centre
        agent = pb.Agent(model, 1, seed=0)
        agent.update(0, centre + 2)
        assert_follows(agent.draw(size=2000)[:, 0], stats.norm(centre + 1, 0.5**0.5))


@pytest.mark.parametrize(
    "change", [{"law": dist.Laplace}, {"power": 3}, {"size": 2}, {"price": 2.0}], ids=str
)
def test_every_kind_of_change_makes_another_model(change):
    before = density_now()
    SETTINGS.update(change)
    assert before.has_changed() and density_now() != before


def test_a_change_inside_an_array_makes_another_model():
    before = density_now()
    SETTINGS["sds"][0] = 2
    assert density_now() != before


def test_an_unchanged_model_is_not_analysed_again_whatever_the_validation(monkeypatch):
    before = density_now()
    monkeypatch.setattr(contract, "analyse", None)
    for validates in (True, False):
        with numpyro.validation_enabled(validates):
            assert density_now() == before == pickle.loads(pickle.dumps(before))


def test_an_agent_never_mixes_its_model_with_a_later_one():
    SETTINGS["centre"] = 7.0
    agent = pb.Agent(model, 1, seed=0)
    SETTINGS["law"] = dist.Laplace
    with pytest.raises(pb.ModelError, match="variable that it reads from outside"):
        agent.update(0, 9.0)
    SETTINGS["law"] = dist.Normal
    agent.update(0, 9.0)
    assert_follows(agent.draw(size=2000)[:, 0], stats.norm(8, 0.5**0.5))


def test_a_saved_agent_is_not_loaded_under_a_changed_prior(tmp_path):
    pb.Agent(model, 1).save(tmp_path / "agent.zip")
    SETTINGS["centre"] = 100.0
    with pytest.raises(pb.ModelError, match="its prior is different"):
        pb.Agent.load(tmp_path / "agent.zip", model)
