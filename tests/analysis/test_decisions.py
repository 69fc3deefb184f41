"""The reader that both commands share: its labels, the rows that it leaves out, and its notes."""

from decimal import Decimal

import duckdb
import numpy as np
import pandas
import polars
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.analysis.logs import cells
from ppl_bandits.analysis.logs.decisions import read_decisions
from ppl_bandits.analysis.logs.numbers import numbers
from ppl_bandits.analysis.logs.sources import Reading, table_of
from tests.data.test_exact import FORMS, IDS


@pytest.fixture
def decisions(tmp_path):
    def read(text, rewards=("reward",)):
        (path := tmp_path / "log.csv").write_text(text, "utf-8")
        return read_decisions(table_of(path, ["arm", *rewards], Reading()), "arm", rewards)

    return read


def texts(log, name="id"):
    labels, codes = table_of(log, [name], Reading()).labels(name)
    return [labels[code] for code in codes]


def as_texts(ids):
    return ["" if x is None else str(x) for x in ids]


@pytest.mark.parametrize("form", FORMS)
def test_long_ids_of_a_frame_stay_apart(form):
    assert texts(FORMS[form]("id", IDS)) == as_texts(IDS)


@pytest.mark.parametrize("kind", ["BIGINT", "UBIGINT", "DECIMAL(18)", "DECIMAL(38, 9)", "VARCHAR"])
@pytest.mark.parametrize("ids", [IDS, IDS[:2], [17, None, 2**53 - 1, 10**15 + 3]])
def test_long_ids_of_a_parquet_file_stay_apart(tmp_path, kind, ids):
    path = tmp_path / "log.parquet"
    duckdb.connect().sql(f"SELECT unnest($1)::{kind} AS id", params=[ids]).write_parquet(str(path))
    assert texts(path) == as_texts(ids)
    found = numbers(table_of(path, ["id"], Reading()), ["id"], ["id"])["id"]
    np.testing.assert_allclose(found, np.array(ids, float), 1e-15)


def test_long_ids_of_text_files_stay_apart(tmp_path):
    frame = polars.DataFrame({"id": IDS, "reward": 1})
    for write in (frame.write_csv, frame.write_ndjson, frame.write_json):
        write(path := tmp_path / "log")
        assert texts(path) == as_texts(IDS)


def test_decimals_as_labels_have_no_trailing_zeros():
    prices = [Decimal("9.90"), Decimal("10.00"), Decimal("NaN")]
    assert texts({"id": prices}) == ["9.9", "10", ""]


def test_ids_that_came_rounded_are_refused(tmp_path, decisions):
    frame = pandas.DataFrame({"arm": np.array(IDS[:2], float), "reward": 1})
    with pytest.raises(ValueError, match="row 0 has .*rounded to a float"):
        read_decisions(table_of(frame, ["arm"], Reading()), "arm", [])
    for text in (frame.to_csv(), "arm,reward\n1.23457E+17,1\n", 'arm,reward\n"1,2E+11",1\n'):
        with pytest.raises(ValueError, match="line 2 has .*rounded to a float"):
            decisions(text)
    assert decisions("arm,reward\n1e+05,1\n1e-12,1\n1e17,1\n").labels == ["1e+05", "1e-12", "1e17"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["17.0", "", "-42.0"], ["17", "", "-42"]),
        (["17.0", "17", "42"], ["17", "17", "42"]),
        (["17.0", "42.0"], ["17.0", "42.0"]),
        (["1.0", "", "1.10", "1.1"], ["1.0", "", "1.10", "1.1"]),
        (["Plan\xa0B", "Plan B", "Plan\u202fB\u200b", "\u200e Plan B"], ["Plan B"] * 4),
        (["m²", "m2", "👩\u200d🔬", "👩🔬"], ["m²", "m2", "👩\u200d🔬", "👩🔬"]),
    ],
)
def test_a_label_is_what_its_writer_meant(written, read):
    assert texts({"id": written}) == read


@pytest.mark.parametrize("levels", [[17, 42], ["17.0", "42.0"], ["Plan\xa0B", "e\u0301"]])
def test_a_frame_and_its_file_give_one_estimate(tmp_path, levels):
    rng = np.random.default_rng(0)
    which, arms = rng.integers(2, size=(2, 400))
    log = pandas.DataFrame({"arm": arms, "reward": 1.0 * (which == arms), "probability": 0.5})
    log["site"] = [*(levels[i] for i in which[:-1]), None]
    model = pb.families.LinearGaussian(noise_sd=0.1)
    agent = pb.Agent(model, 2, sampler="exact", categories={"site": levels}, seed=0)
    agent.update_batch([0, 1, 0, 1], [1, 0, 0, 1], {"site": np.repeat(levels, 2)}, counts=[9] * 4)
    log.to_csv(path := tmp_path / "log.csv")
    estimates = [pb.evaluate(agent, x).estimate for x in (log, path)]
    assert estimates[0] == estimates[1] > 0.9


@pytest.mark.parametrize("missing", ["", "NA", "null", "NaN"])
def test_decisions_that_expired_with_no_reward_are_left_out(decisions, missing):
    found = decisions(
        f"arm,reward,status\nA,{missing},expired\nB,1,reported\nC,0,expired\nB,,reported\n"
    )
    assert (found.labels, found.arms.tolist()) == (["B", "C"], [0, 1, 0])
    assert found.table.left_out.tolist() == [True, False, False, False]
    assert found.table.place(0) == "line 3" and not found.is_mostly_missing
    (note,) = found.table.notes
    assert note.startswith("1 decisions expired with no reward") and "default_reward" in note


def test_a_log_with_few_rewards_or_none(decisions):
    rows = "arm,reward,status\nA,,expired\nB,,expired\n"
    assert decisions(rows + "A,1,reported\n").is_mostly_missing
    assert not decisions(rows + "A,1,reported\n" * 2).is_mostly_missing
    with pytest.raises(ValueError, match="^log.csv: every decision expired"):
        decisions(rows)


def test_one_outcome_of_several_is_an_answer(decisions):
    found = decisions("arm,x,y,status\nA,0,,expired\nB,,,expired\n", ["x", "y"])
    assert found.labels == ["A"]


def test_all_the_remarks_are_in_the_notes_of_the_table(decisions):
    rows = ["Blue,1,true,reported", "blue.,0,true,reported", "A,,true,expired", "A,,false,waiting"]
    notes = decisions("\n".join(["arm,reward,matured,status", *rows])).table.notes
    assert len(notes) == 3 and "not matured" in notes[0] and "expired" in notes[1]
    assert notes[2].startswith("'Blue' and 'blue.' are spelt almost alike")


@pytest.mark.parametrize(
    ("labels", "notes"),
    [(["a b", "a  b"], 1), (["17", "17.0", "x"], 1), (["+", "-", "✅", "a", "b", "1.5"], 0)],
)
def test_only_labels_that_are_almost_alike_get_a_note(decisions, labels, notes):
    found = decisions("arm,reward\n" + "".join(f"{label},1\n" for label in labels))
    assert found.labels == labels and len(found.table.notes) == notes


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.lists(st.tuples(st.sampled_from("ABC"), st.none() | st.integers(0, 9)), max_size=12))
def test_rows_are_left_out_alike_in_any_block(tmp_path_factory, rows):
    frame = pandas.DataFrame([*rows, ("A", 1)], columns=["arm", "reward"]).assign(status="expired")
    frame.to_csv(path := tmp_path_factory.mktemp("blocks") / "log.csv")
    kept = frame.dropna()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_ROWS_AT_ONCE", 3)
        for log in (frame, path):
            found = read_decisions(table_of(log, ["arm"], Reading()), "arm", ["reward"])
            assert [found.labels[arm] for arm in found.arms] == kept["arm"].tolist()
            assert numbers(found.table, ["reward"])["reward"].tolist() == kept["reward"].tolist()


def test_python_callers_name_an_encoding_too(tmp_path):
    (path := tmp_path / "log.csv").write_text("arm,reward,probability\n" + "é,1,1\n" * 50, "cp1252")
    agent = pb.Agent(pb.families.Bernoulli(), ["é"], sampler="exact")
    assert pb.evaluate("é", path, encoding="cp1252").estimate == pytest.approx(1)
    assert pb.replay(agent, path, encoding="cp1252")["used"].item() == 50
    with pytest.raises(ValueError, match="line 2 is not utf-8"):
        pb.evaluate("é", path, encoding="utf-8")


def test_expired_decisions_are_left_out_where_rewards_are_vectors():
    log = {"arm": list("aba"), "reward": [np.nan, [1.0, 2.0], [0.0, 1.0]]}
    log["status"] = ["expired", "reported", "reported"]
    found = read_decisions(table_of(log, ["arm"], Reading()), "arm", ["reward"])
    assert found.labels == ["b", "a"] and found.table.left_out.tolist() == [True, False, False]
