import pytest

from tests.storage import kills


def test_killed_writers_lose_nothing_and_double_nothing(storage, tmp_path):
    lines = kills.kill_writers(storage, tmp_path, kills=5)
    kills.audit(storage, lines)
    # The audit can fail.
    reported = next(line for line in lines if line[0] == "reported")
    for wrong in (["decided", "lost", "a"], reported):
        with pytest.raises((AssertionError, KeyError)):
            kills.audit(storage, [*lines, wrong])
