import numpy as np
import pytest

import ppl_bandits as pb
from ppl_bandits._utils import _progress


@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_long_calls_show_progress_on_a_terminal_alone(on_a_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(on_a_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    agent, y = pb.Agent(pb.families.Gaussian(), 2, seed=0), np.arange(2000.0) % 7
    monkeypatch.setattr(_progress, "PATIENCE", 0)
    for title, call in {
        "Learning rows": lambda: agent.update_batch([0, 1] * 1000, y),
        "Drawing from the posterior": agent.posterior,
        "Diagnosing": lambda: pb.diagnose(agent, draws=1000),
    }.items():
        call()
        printed, shown = capsys.readouterr()
        assert not printed and (title in shown and "100%" in shown) == on_a_terminal


def test_a_quick_call_shows_nothing(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(_progress, "PATIENCE", 1e6)
    pb.Agent(pb.families.Gaussian(), 2).update_batch([0] * 2000, np.zeros(2000))
    assert not capsys.readouterr().err
