"""Columns and files of unusual names are saved, and found again."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest

import ppl_bandits as pb
from ppl_bandits.storage import archive, plain

NAMES = {
    "two levels": pandas.MultiIndex.from_product([["user"], ["age", "visits"]]),
    "numbers in tuples": [("x", (np.int64(1), 2)), ("x", (np.int64(0), 2))],
    "numpy integers": pandas.Index([np.int64(7), np.int32(3)], dtype=object),
    "nullable integers": pandas.Index([7, 3], dtype="Int64"),
    "floats": [np.float32(0.1), np.float32(0.7)],
    "dates": pandas.date_range("2026-01-01", periods=2),
    "intervals": pandas.interval_range(0, 2),
}


def frame_of(names):
    return pandas.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=names)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.to_dict("records")])
def test_columns_keep_their_names_in_a_file(tmp_path, names, form):
    frame = frame_of(NAMES[names])
    agent = pb.Agent(pb.families.LinearGaussian(), 2, sampler="exact", seed=0)
    agent.update_batch([0, 1] * 10, frame.iloc[:, 0], form(frame))
    agent.decide(form(frame[:1])[0] if form(frame) is not frame else frame[:1], id="first")
    agent.save(tmp_path / "agent")
    loaded, swapped = pb.Agent.load(tmp_path / "agent"), form(frame.iloc[:, ::-1])
    for own in (agent, loaded):
        own.report("first", 1.0)
    assert loaded.select_batch(swapped) == agent.select_batch(form(frame))
    assert loaded.select(frame.iloc[:1]) == agent.select(frame.iloc[:1])
    pandas.testing.assert_frame_equal(loaded.log(), agent.log())


@pytest.mark.parametrize("names", NAMES)
def test_columns_keep_their_names_in_a_database(tmp_path, names):
    def opened():
        model = pb.families.LinearGaussian(noise_sd=0.01)
        return pb.Agent(model, 1, sampler="exact", storage=tmp_path / "agent.db")

    frame = frame_of(NAMES[names])
    opened().update_batch([0] * 20, frame.iloc[:, 0], frame)
    drawn = opened().draw(frame.iloc[:1, ::-1], size=10)
    np.testing.assert_allclose(drawn, frame.iloc[0, 0], atol=0.05)


def test_a_model_reads_columns_of_two_levels_by_name(tmp_path):
    def model(context, reward):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("reward", dist.Normal(slope * context["user", "age"], 1), obs=reward)

    frame = frame_of(NAMES["two levels"])
    agent = pb.Agent(model, 2, seed=0)
    agent.update(0, 1.0, frame.iloc[0])
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", model)
    np.testing.assert_array_equal(loaded.draw(frame.iloc[1, ::-1]), agent.draw(frame.iloc[1]))


def test_numpy_names_that_a_file_holds_as_arrays_are_read(tmp_path):
    tree = {"context": {("x", np.int64(3)): np.ones(1), ("x", np.int64(4)): np.zeros(1)}}
    with (tmp_path / "agent").open("w+b") as file:
        archive.write(file, {"rows": archive.listed(tree), "column": np.int64(7)})
        saved = archive.read(file, "It")
    assert archive.nested(saved["rows"]) == tree and {plain.as_key(saved["column"])} == {7}


@pytest.mark.parametrize("name", ["表" * 81 + ".bandit", "🎰" * 63, "a" * 255], ids=len)
def test_a_file_may_have_the_longest_name_that_the_system_allows(tmp_path, name):
    agent = pb.Agent(pb.families.Bernoulli(), 2, sampler="exact")
    agent.update(1, 1)
    agent.save(tmp_path / name)
    assert pb.Agent.load(tmp_path / name).summary()["pulls"].to_dict() == {0: 0, 1: 1}
    assert [path.name for path in tmp_path.iterdir()] == [name]
    (tmp_path / name).write_text("arm,reward,probability\n" + "a,1,1\na,0,1\n" * 50)
    assert pb.evaluate("a", tmp_path / name).estimate == pytest.approx(0.5, abs=0.05)
