"""What `ppl-bandits analyze` does about logs that mislead."""

import base64
import json
import re

import numpy as np
import pandas
import pytest
from matplotlib import pyplot
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.analysis.experiments import fitting, periods
from ppl_bandits.analysis.logs import dates
from ppl_bandits.analysis.logs.tables import Table
from tests.cli.test_analyze import BY_TOTALS, by_arm

RAMP = (
    "week,arm,clicks,seen\n1,old,1800,90000\n1,new,180,10000\n2,old,400,10000\n2,new,3240,90000\n"
)


def as_json(result):
    assert result[0] == 0, result[2]
    return json.loads(result[1])


@pytest.mark.parametrize("model", ["bernoulli", "poisson", "gaussian(noise_sd=0.17)"])
def test_a_ramp_does_not_crown_the_worse_arm(analyze, model):
    plain = as_json(analyze(RAMP, *BY_TOTALS, "--json", model=model))
    assert not plain["best_arm"]["stop"] and "pass --period" in plain["assumes"]
    assert (
        "'week'" in plain["findings"][0]
        and "'old' is ahead of 'new' in 2 of 2" in plain["findings"][0]
    )
    found = as_json(analyze(RAMP, *BY_TOTALS, "--period", "Week", "--json", model=model))
    old, new = found["arms"]
    assert (old["arm"], found["best_arm"]["arm"]) == ("old", "old")
    assert old["mean"] - new["mean"] == pytest.approx(0.003, abs=2e-4)
    # Each week's difference has the variance of 9,000 rows.
    assert old["p_best"] == pytest.approx(
        stats.norm.cdf(0.003 / (0.027 / 18_000) ** 0.5), abs=0.006
    )
    assert "in 2 of the 2 periods" in found["findings"][0]


def test_a_real_lead_is_still_found_and_an_even_split_raises_no_doubt(analyze):
    log = RAMP.replace("1,new,180,", "1,new,280,").replace("3240", "5000")
    assert as_json(analyze(log, *BY_TOTALS, "--period", "week", "--json"))["best_arm"]["stop"]
    even = "week,arm,clicks,seen\n1,a,10,900\n1,b,60,900\n2,a,90,900\n2,b,150,900\n"
    assert as_json(analyze(even, *BY_TOTALS, "--json"))["findings"] == []


@pytest.mark.parametrize(("size", "base"), [(5000, 0.02), (60, 0.01), (40, 0.4)])
def test_equal_arms_seldom_win_however_the_split_and_the_base_rate_move(size, base):
    rng, winners = np.random.default_rng(0), 0
    for _ in range(200):
        second = np.rint(size * np.linspace(0.02, 0.98, 12)).astype(int)
        trials = np.column_stack([size - second, second])
        clicks = rng.binomial(trials, base * np.linspace(0.5, 2, 12)[:, None]).ravel()
        counts = np.append(clicks, trials.ravel() - clicks)
        cells = periods.Cells.of(
            np.arange(48) % 2, np.arange(48) // 2 % 12, np.repeat([1, 0], 24), counts
        )
        tables = [pandas.DataFrame({"mean": means}) for means in ([0, 1], [1, 0])]
        winners += any(fitting.verdict_within_periods(cells, x, 0.05, 0).stop for x in tables)
    assert winners <= 10


@pytest.mark.parametrize(
    "cells",
    [
        ["2026-01-02", "2 Jan 2026", "Jan 13, 2026", "13.01.2026"],
        ["1/2/2026", "01/02/2026", "3/2/2026", "03/02/2026"],
        ["1/13/26 9:05 AM", "1/13/26 11:50 PM", "1/14/26 0:01", "2026-01-14T08:00:00Z"],
        [1767312000, 1767398399, 1767398400, 1767400000.5],
        ["Week 1", "week 1 ", "Week 2", "Week 2"],
    ],
)
def test_dates_as_people_write_them(cells):
    found = dates.periods_of(Table.of_frame({"day": cells}), "day", np.arange(4) % 2)
    assert found.tolist() == [0, 0, 1, 1]


def test_dates_that_could_be_two_days_are_refused():
    table = Table.of_frame({"day": ["2026-01-02", "1/2/2026"]})
    with pytest.raises(ValueError, match="'1/2/2026' could have its day or its month first"):
        dates.periods_of(table, "day", np.arange(2))


@pytest.mark.parametrize(
    ("model", "more"), [("bernoulli", ()), ("linear-gaussian", ("--context", "land"))]
)
def test_segments_and_text_contexts(analyze, model, more, tmp_path):
    log = (
        "land,arm,clicks,seen\n日本,a,300,1000\n日本,b,100,1000\n<de>,a,100,1000\n<de>,b,500,2000\n"
    )
    options = *BY_TOTALS, "--by", "land", *more, "--json", "--html", tmp_path / "a.html"
    table = pandas.DataFrame(as_json(analyze(log, *options, model=model))["segments"])
    assert table["segment"].tolist() == ["<de>", "<de>", "日本", "日本"]
    assert table["pulls"].tolist() == [1000, 2000, 1000, 1000]
    assert table["mean"].tolist() == pytest.approx([0.1, 0.25, 0.3, 0.1], abs=0.003)
    page = (tmp_path / "a.html").read_text("utf-8")
    (picture,) = re.findall(r"svg\+xml;base64,([^\"]+)", page)
    assert "<de>" not in page and "日本</text>" in base64.b64decode(picture).decode()


@pytest.mark.filterwarnings("error")
def test_no_label_is_drawn_as_boxes():
    figure = pb.Agent(
        pb.families.Bernoulli(), ["日本", "नमस्ते", "Щи", "🎉", "a\x1b"], sampler="exact"
    ).plot()
    figure.canvas.draw()  # A missing glyph would warn.
    assert "Щи" in [text.get_text() for text in figure.axes[0].get_yticklabels()]
    pyplot.close(figure)


def test_the_split_is_checked_against_the_plan(analyze):
    log = "arm,clicks,seen\nA,900,9000\nB,300,1200\n"
    found = as_json(analyze(log, *BY_TOTALS, "--split", "A=90%, B=10%", "--json"))
    assert found["split_p_value"] == pytest.approx(stats.chi2.sf(180**2 / 9180 + 180**2 / 1020, 1))
    assert not found["best_arm"]["stop"] and "'B' has 11.8%" in found["findings"][0]
    assert as_json(analyze(log, *BY_TOTALS, "--split", "A=7.5", "--split", "B=1", "--json"))[
        "best_arm"
    ]["stop"]
    assert "a share above 0 for each" in analyze(log, *BY_TOTALS, "--split", "A=1")[2]


def test_thin_arms_are_pooled(analyze):
    clicks = np.random.default_rng(0).binomial(2000, 0.004, 79)
    log = "arm,clicks,seen\nthin,0,4\n" + "".join(f"a{i},{x},2000\n" for i, x in enumerate(clicks))
    assert "--model pooled-bernoulli" in as_json(analyze(log, *BY_TOTALS, "--json"))["findings"][0]
    thin = by_arm(analyze(log, *BY_TOTALS, "--json", model="pooled-bernoulli")).loc["thin"]
    assert 0.003 < thin["mean"] < 0.005 and thin["traffic"] < 0.05
