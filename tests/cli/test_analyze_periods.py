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
from benchmarks import experiment_logs as logs
from ppl_bandits.analysis.experiments import periods, verdicts
from tests.cli.test_analyze import BY_TOTALS, by_arm
from tests.cli.test_analyze_scatter import assert_withheld, report

RAMP = (
    "week,arm,clicks,seen\n1,old,1800,90000\n1,new,180,10000\n2,old,400,10000\n2,new,3240,90000\n"
)


def as_json(result):
    assert result[0] == 0, result[2]
    return json.loads(result[1])


@pytest.mark.parametrize("model", ["bernoulli", "poisson", "gaussian(noise_sd=0.17)"])
def test_a_ramp_does_not_crown_the_worse_arm(analyze, model):
    unnamed = as_json(analyze(RAMP.replace("week", "wave"), *BY_TOTALS, "--json", model=model))
    assert not unnamed["best_arm"]["stop"] and "pass --period" in unnamed["assumes"]
    assert "'wave'" in unnamed["best_arm"]["objection"]
    assert "'old' is ahead of 'new' in 2 of 2" in unnamed["findings"][0]
    by_default = as_json(analyze(RAMP, *BY_TOTALS, "--json", model=model))
    found = as_json(analyze(RAMP, *BY_TOTALS, "--period", "Week", "--json", model=model))
    assert by_default["arms"] == found["arms"] and "changes with 'week'" in by_default["assumes"]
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
        winners += any(verdicts.of_means(cells, x, None, 0.05, 0).stop for x in tables)
    assert winners <= 10


def ramp_at_noon():
    """The second arm is a tenth worse, and gets the good half of the day on which it takes over."""
    return logs.ramp_inside_a_day(np.random.default_rng(0), 12_000, lift=-0.1)


@pytest.mark.parametrize("options", [(), ("--period", "time")])
def test_a_period_is_cut_where_the_split_changes(analyze, options):
    found = report(analyze, ramp_at_noon(), *options)
    assert found["best_arm"]["arm"] == "a" and "within 4 periods" in found["assumes"]
    for arm, truth in zip(found["arms"], [0.4, 0.36], strict=True):
        assert arm["lower"] < truth < arm["upper"]


def test_the_time_of_day_may_be_compact_a_count_or_a_column_of_its_own(analyze):
    log = ramp_at_noon()
    times, expected = pandas.to_datetime(log["time"]), report(analyze, log)["arms"]
    nanoseconds = times.dt.as_unit("ns").astype("int64")
    for column in (times.dt.strftime("%Y%m%d%H%M%S"), nanoseconds // 1000, nanoseconds):
        assert report(analyze, log.assign(time=column), "--period", "time")["arms"] == expected
    apart = log.assign(day=times.dt.date, time=times.dt.time)
    assert report(analyze, apart, "--period", "day")["arms"] == expected


def test_with_no_time_of_day_the_order_of_the_rows_betrays_the_ramp(analyze):
    log = ramp_at_noon()
    log["time"] = log["time"].str[:10]
    for own, options in [(log, ("--period", "time")), (log.drop(columns="time"), ())]:
        assert_withheld(report(analyze, own, *options), "the split changes along the rows")


@pytest.mark.parametrize("keys", [["arm"], ["reward"], ["arm", "reward"], ["date", "reward"]])
def test_a_sorted_log_is_no_ramp(analyze, keys):
    rng = np.random.default_rng(0)
    arms, dates = (
        rng.integers(2, size=3000),
        np.sort(rng.choice(["2026-01-01", "2026-01-02"], 3000)),
    )
    log = logs.visits(rng, arms, 0.2 + 0.3 * arms, date=dates).sort_values(keys, kind="stable")
    assert report(analyze, log)["best_arm"]["stop"]


def test_an_outcome_of_the_arms_is_not_taken_for_a_period_or_a_user(analyze):
    rng = np.random.default_rng(0)
    arms = rng.integers(2, size=8000)
    log = logs.visits(rng, arms, 0.1 + 0.1 * arms)
    found = report(
        analyze,
        log.assign(
            cents=log["reward"] * rng.integers(1, 30, 8000) * (1000 + arms),
            in_cart=log["reward"] | (rng.random(8000) < 0.1),
            time=rng.poisson(5 + log["reward"]),
            last_seen=logs.START + 9 * log["reward"].to_numpy() + rng.integers(3, size=8000),
        ),
    )
    assert found == report(analyze, log) and found["best_arm"]["stop"]


def test_arms_that_never_ran_together_get_no_verdict(analyze):
    log = "date,arm,clicks,seen\n2026-01-01,a,100,5000\n2026-01-08,b,300,5000\n"
    found = as_json(analyze(log, *BY_TOTALS, "--json"))
    assert_withheld(found, "never ran beside it")
    assert found["arms"][0]["mean"] == pytest.approx(0.06, abs=0.001)


def test_a_models_own_value_decides_within_periods(analyze, tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpyro, numpyro.distributions as dist\n"
        "arms, arm_params = ['cheap', 'dear'], {'price': [10.0, 40.0]}\n"
        "def model(reward, price):\n"
        "    rate = numpyro.sample('rate', dist.Beta(1, 1))\n"
        "    numpyro.deterministic('value', price * rate)\n"
        "    numpyro.sample('reward', dist.Bernoulli(rate), obs=reward)\n"
    )
    log = "week,arm,clicks,seen\n1,cheap,2700,9000\n1,dear,150,1000\n"
    log += "2,cheap,400,1000\n2,dear,1800,9000\n"
    found = as_json(analyze(log, *BY_TOTALS, "--json", model=tmp_path / "model.py"))
    assert (found["best_arm"]["arm"], found["best_arm"]["stop"]) == ("dear", True)
    assert [arm["mean"] for arm in found["arms"]] == pytest.approx([7, 3.5], rel=0.02)


def test_a_context_that_explains_the_drift_makes_no_winner_in_a_ramp(analyze):
    rng, day = np.random.default_rng(0), np.arange(6000) * logs.DAYS // 6000
    x, arms = day / 4 + rng.normal(size=6000), (rng.random(6000) < logs.RAMP[day]).astype(int)
    log = pandas.DataFrame({"day": day, "arm": arms, "x": x, "reward": rng.normal(x)})
    found = report(analyze, log, "--context", "x", model="linear-gaussian")
    assert all(abs(arm["mean"] - x.mean()) < 0.15 for arm in found["arms"])
    within = report(analyze, log, "--context", "x", "--period", "day", model="linear-gaussian")
    assert not found["best_arm"]["stop"] and not within["best_arm"]["stop"]
    unexplained = log.assign(x=rng.normal(size=6000))
    model = "linear-gaussian(noise_sd=1.7)"
    assert_withheld(report(analyze, unexplained, "--context", "x", model=model), "'day'")


@pytest.mark.parametrize("options", [(), ("--period", "day")])
def test_only_the_periods_that_are_compared_are_checked_against_the_plan(analyze, options):
    log = "day,arm,clicks,seen\n1,a,500,10000\n2,a,250,5010\n2,b,400,4990\n3,a,250,5000\n"
    options = *BY_TOTALS, *options, "--split", "equal", "--json"
    found = as_json(analyze(log + "3,b,400,5000\n", *options))
    assert found["split_p_value"] == pytest.approx(stats.binomtest(9990, 20_000).pvalue, abs=0.01)
    assert found["best_arm"]["stop"] and "33.3% of it, and are not checked" in found["findings"][0]
    assert_withheld(as_json(analyze(log + "3,b,320,4000\n", *options)), "not as planned")


def test_dates_that_could_be_two_days_are_refused(analyze):
    log = "day,arm,clicks,seen\n2026-01-02,a,1,9\n1/2/2026,b,1,9\n"
    error = analyze(log, *BY_TOTALS, "--period", "day")[2]
    assert "log.csv: " in error and "'1/2/2026' could have its day or its month first" in error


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
