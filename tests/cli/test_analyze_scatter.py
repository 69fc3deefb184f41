"""What `ppl-bandits analyze` does about rows that are not independent."""

import json
import re

import numpy as np
import pandas
import pytest
from scipy import stats

from benchmarks import experiment_logs as logs


def arguments(log):
    trials = ("--trials", "trials") if "trials" in log else ()
    text = log.drop(columns="truth", errors="ignore").to_csv(index=False)
    return text, "--arm", "arm", "--reward", "reward", *trials


def report(analyze, log, *options, model="bernoulli"):
    status, out, error = analyze(*arguments(log), *options, "--json", model=model)
    assert status == 0, error
    return json.loads(out)


def assert_withheld(found, reason):
    verdict = found["best_arm"]
    assert (verdict["stop"], verdict["guarantee"]) == (False, "unproven")
    assert reason in verdict["objection"] and reason in found["verdict"]


def errors(found, table="arms"):
    """The standard errors that the intervals amount to."""
    rows = sorted(found[table], key=lambda row: (row.get("segment"), row["arm"]))
    return np.array([row["upper"] - row["lower"] for row in rows]) / 2 / stats.norm.ppf(0.975)


def days_that_scatter(lift=0.0):
    """With no lift, the second arm leads by a fifth in total, but on only 16 days of 29."""
    return logs.scattered_days(np.random.default_rng(9), sd=0.3, lift=lift, days=29)


@pytest.mark.parametrize("name", ["user_id", "Kunde"])
def test_one_heavy_customer_makes_no_winner(analyze, name):
    log = logs.heavy_customer(np.random.default_rng(0)).rename(columns={"user_id": name})
    assert report(analyze, log.drop(columns=name))["best_arm"]["stop"]
    found = report(analyze, log)
    assert_withheld(found, f"rows with the same {name!r} are not independent")
    assert "one has 150 rows" in found["findings"][0] and found["arms"][0]["p_best"] < 0.95
    by_user = report(analyze, log, "--unit", name)
    assert not by_user["best_arm"]["stop"] and by_user["best_arm"]["objection"] is None
    assert all(arm["lower"] < 0.05 < arm["upper"] < 0.07 for arm in by_user["arms"])


def test_by_unit_the_intervals_are_those_of_the_users_means_and_a_true_lead_wins(analyze):
    log = logs.repeated_users(np.random.default_rng(0), lift=0.25).drop(columns="date")
    users = log.groupby(["arm", "user_id"])["reward"].mean().groupby("arm")
    found = report(analyze, log, "--unit", "user_id")
    assert [arm["mean"] for arm in found["arms"]] == pytest.approx(users.mean()[::-1], abs=0.003)
    assert errors(found) == pytest.approx(users.sem(), rel=0.08)
    assert found["best_arm"]["stop"] and found["best_arm"]["guarantee"] == "approximate"


def test_long_ids_stay_apart_and_the_split_counts_users(analyze):
    log = logs.repeated_users(np.random.default_rng(0))
    options = "--unit", "user_id", "--split", "equal"
    found = report(analyze, log, *options)
    users = log.groupby("arm")["user_id"].nunique()
    assert found["split_p_value"] == pytest.approx(stats.chisquare(users).pvalue)
    assert report(analyze, log.assign(user_id=log["user_id"] + 9 * 10**17), *options) == found


def test_ids_that_repeat_harmlessly_do_not_hold_the_verdict_back(analyze):
    rng = np.random.default_rng(0)
    users = rng.integers(1000, size=4000)
    found = report(analyze, logs.visits(rng, users % 2, 0.1 + users % 2 / 10, user_id=users))
    assert found["best_arm"]["stop"] and "not clearly alike" in found["findings"][0]


def test_one_unit_for_an_arm_is_no_comparison(analyze):
    log = pandas.DataFrame({"arm": ["a", "b"], "shop": [1, 2], "reward": [10, 90], "trials": 100})
    assert_withheld(report(analyze, log, "--unit", "shop"), "only one unit")


def test_users_are_noticed_under_several_rewards(analyze, tmp_path):
    (tmp_path / "model.py").write_text(
        "import numpyro, numpyro.distributions as dist\n"
        "def model(reward):\n"
        "    rate = numpyro.deterministic('value', numpyro.sample('rate', dist.Beta(1, 1)))\n"
        "    numpyro.sample('first', dist.Bernoulli(rate), obs=reward['reward'])\n"
        "    numpyro.sample('second', dist.Bernoulli(rate), obs=reward['again'])\n"
    )
    log = logs.heavy_customer(np.random.default_rng(0))
    log["again"] = np.random.default_rng(1).binomial(1, 0.05, len(log))
    found = report(analyze, log, "--reward", "again", model=tmp_path / "model.py")
    assert_withheld(found, "are not independent")


@pytest.mark.parametrize("model", ["bernoulli", "poisson", "gaussian(noise_sd=0.22)"])
@pytest.mark.parametrize("column", ["date", "named", "unknown", None])
def test_the_verdict_and_the_intervals_allow_for_days_that_scatter(analyze, model, column):
    log = days_that_scatter()
    rates = (log["reward"] / log["trials"]).to_numpy().reshape(-1, 2)
    log = log.rename(columns={"date": column}) if column else log.drop(columns="date")
    found = report(analyze, log, *(("--period", column) if column == "named" else ()), model=model)
    assert not found["best_arm"]["stop"] and found["best_arm"]["guarantee"] == "approximate"
    assert "scatter between" in found["findings"][-1]
    test = (stats.ttest_rel if column else stats.ttest_ind)(*rates.T)
    assert np.hypot(*errors(found)) == pytest.approx(
        abs(np.diff(rates).mean() / test.statistic), rel=0.2
    )


def test_a_lead_beyond_the_scatter_still_wins_and_the_sum_alone_would_mislead(analyze):
    assert report(analyze, days_that_scatter(lift=0.04))["best_arm"]["stop"]
    summed = days_that_scatter().groupby("arm", as_index=False)[["reward", "trials"]].sum()
    assert report(analyze, summed)["best_arm"]["stop"]


def test_each_segment_allows_for_its_own_scatter(analyze):
    calm = logs.scattered_days(np.random.default_rng(0), sd=0, days=29)
    log = pandas.concat([calm.assign(land="calm"), days_that_scatter().assign(land="wild")])
    found = errors(report(analyze, log, "--by", "land"), "segments")
    assert found[:2] == pytest.approx((0.05 * 0.95 / 580_000) ** 0.5, rel=0.2)
    assert found[2:] == pytest.approx(0.3 * 0.05 / 29**0.5, rel=0.35)


def running(log, *keys):
    return log.assign(**log.groupby(["arm", *keys])[["reward", "trials"]].cumsum())


@pytest.mark.parametrize("shape", ["as it is", "newest first", "no dates", "by land"])
def test_running_totals_are_named_and_not_added_up(analyze, shape):
    daily = logs.scattered_days(np.random.default_rng(0), sd=0, lift=0.01)
    if shape == "by land":
        daily = pandas.concat([daily.assign(land="x"), daily.assign(land="y")], ignore_index=True)
    log = running(daily, *(["land"] if shape == "by land" else []))
    log = {"newest first": log[::-1], "no dates": log.drop(columns="date")}.get(shape, log)
    found = report(analyze, log)
    assert_withheld(found, "running totals")
    assert found["observations"] == daily["trials"].sum()
    assert report(analyze, daily)["best_arm"]["stop"]


def test_countries_in_order_of_size_and_creeping_traffic_are_no_running_totals(analyze):
    log = pandas.DataFrame({"arm": [*"ababab"], "land": [*"xxyyzz"]})
    by_size = log.assign(trials=np.repeat([1000, 2000, 3000], 2), reward=[9, 50, 20, 99, 31, 151])
    creeping = log.assign(trials=np.arange(2000, 2006), reward=[80, 200, 99, 215, 120, 240])
    for own in (by_size, creeping.drop(columns="land")):
        assert report(analyze, own)["best_arm"]["stop"]
    assert_withheld(report(analyze, by_size.drop(columns="land")), "running totals")


def test_days_that_are_given_whole_to_an_arm_are_units(analyze):
    log = logs.scattered_days(np.random.default_rng(0), sd=0.1, lift=0.05, days=29)
    log = log[log["arm"] == np.random.default_rng(0).choice(["a", "b"], 29).repeat(2)]
    assert_withheld(found := report(analyze, log), "never ran beside it")
    by_day = report(analyze, log, "--unit", "date")
    expected = (log["reward"] / log["trials"]).groupby(log["arm"]).sem()
    assert by_day["best_arm"]["stop"]
    assert errors(by_day)[1] == pytest.approx(expected["b"], rel=0.25)
    assert errors(found)[1] == pytest.approx(expected["b"], rel=0.25)


def test_a_broken_assumption_is_never_stop_or_proven_in_any_output(analyze, tmp_path):
    log = running(logs.scattered_days(np.random.default_rng(0), sd=0, lift=0.01)).assign(land="x")
    _, out, _ = analyze(*arguments(log), "--by", "land", "--html", tmp_path / "a.html")
    page = re.sub(r"(?s)<style.*</style>|<img.*?>", "", (tmp_path / "a.html").read_text("utf-8"))
    for text in (out, page):
        assert "running totals" in text and not re.search(r"(?i)\bstop\b|\bproven\b", text)


@pytest.mark.parametrize(
    ("model", "size", "options"),
    [
        ("gaussian(prior_sd=100)", 12, ()),
        ("gaussian(prior_sd=100, noise_sd=8)", 3000, ("--period", "day")),
        ("linear-gaussian(prior_sd=100)", 300, ("--context", "day")),
        ("poisson", 300, ()),
    ],
)
def test_constants_that_make_a_family_overconfident_withhold_the_verdict(
    analyze, model, size, options
):
    arms = np.arange(size) % 2
    rewards = np.random.default_rng(0).normal(40 + 10 * arms, 10).round()
    log = pandas.DataFrame({"arm": arms, "day": np.arange(size) * 3 // size, "reward": rewards})
    assert_withheld(report(analyze, log, *options, model=model), "vary more than the model assumes")
    suited = report(analyze, log, *options, model="linear-gaussian(prior_sd=100, noise_sd=10)")
    assert suited["best_arm"]["objection"] is None


def test_a_check_that_objects_in_one_segment_is_reported(analyze):
    rng, lands = np.random.default_rng(0), np.repeat(["calm", "wild"], [4000, 40])
    rewards = rng.normal(0, np.where(lands == "calm", 1, 3))
    log = pandas.DataFrame({"arm": np.arange(4040) % 2, "land": lands, "reward": rewards})
    (finding,) = report(analyze, log, "--by", "land", model="gaussian")["findings"]
    assert finding.startswith("Where 'land' is 'wild'") and "overconfident" in finding


def test_small_rates_are_printed_with_their_digits(analyze, tmp_path):
    log = pandas.DataFrame({"arm": ["a", "b"], "reward": [312, 355], "trials": 10**6})
    _, out, _ = analyze(*arguments(log), "--html", tmp_path / "a.html")
    for text in (out, (tmp_path / "a.html").read_text("utf-8")):
        assert "0.000312" in text and re.search(r"0\.0002[78]\d to 0\.0003[45]\d", text)


def test_intervals_that_a_hint_of_scatter_widens_say_so(analyze):
    rare, usual = (
        [0, 0, 0, 2, 1, 0, 0, 0, 0, 2, 0, 1, 6, 2],
        [10, 5, 3, 4, 4, 5, 4, 4, 8, 9, 5, 6, 2, 7],
    )
    log = pandas.DataFrame({"day": [*range(14)] * 2, "arm": np.repeat(["a", "b"], 14)})
    assert "may scatter" in str(report(analyze, log.assign(reward=rare + usual, trials=285)))
    assert "may scatter" not in str(report(analyze, log.assign(reward=usual * 2, trials=285)))


def test_a_hint_of_scatter_holds_the_verdict_back_while_the_days_are_few(analyze):
    def days(count):
        # The daily leads give a chi-squared of about 1.9 for each degree of freedom.
        leads = 300 + 62 * np.resize([1, -1], count)
        log = pandas.DataFrame({"day": [*range(count)] * 2, "arm": np.repeat(["a", "b"], count)})
        return log.assign(reward=[*(1000 + leads), *[1000] * count], trials=20_000)

    few = report(analyze, days(2))
    assert not few["best_arm"]["stop"] and "too few to tell" in few["findings"][0]
    assert report(analyze, days(2).assign(reward=[1300, 1300, 1000, 1000]))["best_arm"]["stop"]
    assert report(analyze, days(8))["best_arm"]["stop"]
