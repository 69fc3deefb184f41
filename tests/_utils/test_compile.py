"""Compiling several programs side by side."""

import numpy as np
import pytest

from ppl_bandits._utils._compile import compile_ahead, compiled, compiling_time


def test_a_rehearsal_compiles_for_the_real_calls_and_runs_nothing(compilations):
    scaled, x, seen = compiled(lambda factor, x: factor * x), np.ones(3, np.float32), []
    with compiling_time() as compiling:
        compile_ahead(lambda: seen.extend(scaled(factor, x) for factor in (2, 3)))
    assert np.shape(seen) == (2, 3) and not np.any(seen) and compiling.seconds > 0
    compilations.clear()
    assert scaled(2, x).tolist() == [2] * 3 and scaled(3, x).tolist() == [3] * 3
    assert not compilations


def test_calls_run_again_after_a_rehearsal_that_failed():
    scaled, x = compiled(lambda factor, x: factor * x), np.ones(3, np.float32)
    with pytest.raises(TypeError):
        compile_ahead(lambda: scaled("a", x))
    assert scaled(2, x).tolist() == [2] * 3
