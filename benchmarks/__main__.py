"""Runs the benchmarks that need no outside data, or those of some modules. It needs Linux.

python -m benchmarks [MODULE ...]

Each job is a module and some of its parts, and has a process of its own. Its output goes to a file
in results/benchmarks.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from benchmarks.report import publish

# These measure no time, so each takes one core. The longest come first, so that all end together.
STATISTICAL = [
    "best_arm scales gallery_scales undiscounted gallery",
    "gallery",
    "fidelity",
    "tuning reservoirs brackets functions tasks fresh_tasks",
    "late",
    "regret",
    "service regret peer neglect fidelity",
    "catalogue colder frequencies uniform",
    "analysis",
    "best_arm reference errors ties budget",
    "evaluation coverage troubles power",
    "verdicts right wrong",
    "server memory",
]
# Each of these has the machine to itself.
TIMED = [
    "speed",
    "catalogue week",
    "ledger",
    "server speed",
    "identify_speed",
    "verdicts timing",
    "evaluation scale_arm scale_agent scale_csv",
    "service cost",
    "tuning overhead",
]
ROOT = Path(__file__).parents[1]
LOGS = ROOT / "results" / "benchmarks"


def _minutes(job: str, core: int | None = None) -> float | None:
    """Those that a job took, or None if it failed."""
    module, *parts = job.split()
    command = [sys.executable, "-u", "-m", f"benchmarks.{module}", *parts]
    if core is not None:
        command = ["taskset", "--cpu-list", str(core), *command]
    began, path = time.perf_counter(), LOGS / f"{'-'.join(job.split()[:2])}.log"
    with path.open("w") as log:
        has_failed = subprocess.run(command, stdout=log, stderr=log, cwd=ROOT).returncode
    minutes = (time.perf_counter() - began) / 60
    print(f"{job}: {f'FAILED, see {path}' if has_failed else f'{minutes:.1f} min'}", flush=True)
    return None if has_failed else minutes


def _side_by_side(jobs: list[str]) -> list[float | None]:
    free = SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def on_a_free_core(job: str) -> float | None:
        minutes = _minutes(job, core := free.get())
        free.put(core)
        return minutes

    with ThreadPoolExecutor(free.qsize()) as threads:
        return list(threads.map(on_a_free_core, jobs))


def main() -> None:
    modules = {job.split()[0] for job in STATISTICAL + TIMED}
    if unknown := set(sys.argv[1:]) - modules:
        sys.exit(f"Unknown modules {sorted(unknown)}; choose from {sorted(modules)}.")
    statistical, timed = (
        [job for job in jobs if job.split()[0] in (sys.argv[1:] or modules)]
        for jobs in (STATISTICAL, TIMED)
    )
    LOGS.mkdir(parents=True, exist_ok=True)
    began = time.perf_counter()
    minutes = _side_by_side(statistical) + [_minutes(job) for job in timed]
    if None in minutes:
        sys.exit(1)
    by_module = dict.fromkeys(sorted(modules), 0.0)
    for job, own in zip(statistical + timed, minutes, strict=True):
        by_module[job.split()[0]] += own
    rows = [[f"`{module}`", f"{own:.0f}"] for module, own in by_module.items() if own]
    rows.append(["All, with some side by side", f"{(time.perf_counter() - began) / 60:.0f}"])
    publish("README", "minutes", ["Module", "Minutes"], rows, partial=bool(sys.argv[1:]))


if __name__ == "__main__":
    main()
