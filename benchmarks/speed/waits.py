"""The waits in a new process: for a first decision, and for the command."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import page

_FIRST_DECISION = """
import time
began = time.perf_counter()
import numpy as np
from ppl_bandits import Agent
from models import {0} as source
imported = time.perf_counter()
settings = {{k: getattr(source, k) for k in ("arm_params", "example") if hasattr(source, k)}}
agent = Agent(source.model, source.arms, **settings)
arm = agent.select({1})
decided = time.perf_counter()
agent.update(arm, {2}, {1})
print(imported - began, decided - imported, time.perf_counter() - decided)
"""


def waits() -> None:
    rows = []
    for arguments in [
        ("clicks", "np.ones(4)", 1),
        ("hierarchical_clicks", None, 1),
        ("revenue", None, {"bought": 1, "amount": 9.5}),
    ]:
        script = [sys.executable, "-c", _FIRST_DECISION.format(*arguments)]
        seconds = subprocess.run(script, check=True, capture_output=True, text=True).stdout.split()
        rows.append([f"`{arguments[0]}.py`", *(f"{float(s):.1f}" for s in seconds)])
    header = ["Model", "Imports, s", "`Agent` and first `select`, s", "First `update`, s"]
    page.publish("first", header, rows)

    with tempfile.TemporaryDirectory() as cache:

        def run(words: str) -> str:
            command, began = Path(sys.executable).with_name("ppl-bandits"), time.perf_counter()
            env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            subprocess.run([command, *words.split()], check=True, capture_output=True, env=env)
            return f"{time.perf_counter() - began:.2f}"

        commands = "--help", "simulate models/clicks.py"
        rows = [[f"`ppl-bandits {words}`", run(words), run(words)] for words in commands]
    page.publish("command", ["Command", "First run, s", "Second run, s"], rows)
