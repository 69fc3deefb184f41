"""Columns of dates and times."""

import numpy as np
import pytest

from ppl_bandits.analysis.logs import dates
from ppl_bandits.analysis.logs.tables import Table

SECONDS = np.array([1767312000, 1767398399, 1767398400, 1767400000])


def times_of(cells, arms=(0, 1, 0, 1)):
    labels, codes = Table.of_frame({"day": cells}).labels("day")
    return dates.times_of("day", labels, codes, np.array(arms))


@pytest.mark.parametrize(
    "cells",
    [
        ["2026-01-02", "2 Jan 2026", "Jan 13, 2026", "13.01.2026"],
        ["1/2/2026", "01/02/2026", "3/2/2026", "03/02/2026"],
        ["Week 9", "week 9 ", "Week 10", "Week 10"],
        ["20251231", "20251231", "20260101", "20260101"],
        [str(9 * 10**17 + i // 2) for i in range(4)],
    ],
)
def test_periods_as_people_write_them(cells):
    assert times_of(cells).periods.tolist() == [0, 0, 1, 1]
    assert times_of(cells[::-1]).periods.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "cells",
    [
        ["1/13/26 12:05 AM", "1/13/26 1:50 PM", "1/14/26 0:01", "2026-01-14T08:00:00Z"],
        [20260113093000, 20260113235959, 20260114000000, 20260114093000],
        ["20260113T0930Z", "20260113T2359Z", "20260114T0000Z", "20260114T0930Z"],
        [f"{x:.9e}" for x in SECONDS * 10**9],
        SECONDS + 0.5,
        *(SECONDS * 1000**power for power in range(4)),
    ],
)
def test_times_are_put_into_days_and_keep_their_order(cells):
    found = times_of(cells)
    assert (found.periods.tolist(), found.instants.tolist()) == ([0, 0, 1, 1], [0, 1, 2, 3])


def test_times_that_the_arms_share_are_periods_and_a_counter_is_only_an_order():
    assert times_of(SECONDS[[0, 0, 1, 1]]).periods.tolist() == [0, 0, 1, 1]
    order = np.random.default_rng(0).permutation(400)
    counted = times_of(order / 8, order % 2)
    assert not counted.periods.any() and counted.instants.tolist() == order.tolist()


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("x", ["2026-01-13 09:30", "2026-01-14 10:00"], True),
        ("Week", ["1", "2"], True),
        ("createdAt", ["1767312000123"], True),
        ("time", ["0", "3.5", "7"], True),
        ("time", ["7", "0", "3.5"], False),
        ("user_id", ["1767312000", "1767312001"], False),
        ("version", ["1.2.3", "1.2.4"], False),
        ("days_active", ["1", "2"], False),
        ("last_seen", ["2026-01-13"], False),
    ],
)
def test_which_columns_tell_the_time(name, labels, expected):
    assert dates.tells_the_time(name, labels) == expected
