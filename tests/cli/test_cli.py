"""The `ppl-bandits` command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import xarray
from matplotlib.image import imread

from ppl_bandits.reproduce import approximation as approximation_figure
from ppl_bandits.reproduce import langevin as langevin_figure


def test_reproduce_langevin_writes_a_picture_a_table_and_the_runs(run, tmp_path, monkeypatch):
    # The slowest to compile, and test_simulate.py runs it through the same function.
    monkeypatch.delitem(langevin_figure.LABELS, "sgld")
    status, out, _ = run("reproduce", "langevin", "--out", tmp_path, "--runs", 3, "--horizon", 40)
    assert status == 0
    runs = xarray.load_dataset(tmp_path / "langevin.nc")
    assert dict(runs.regret.sizes) == {"algorithm": 4, "prior": 3, "run": 3, "round": 40}
    assert runs.lai_robbins[-1] == pytest.approx(2 * sum(1 / np.arange(1, 10)) * np.log(40))
    final = runs.regret.sel(algorithm="sgld-paper", prior="bad", round=40).values
    row = pandas.read_csv(tmp_path / "langevin.csv", index_col=[0, 1]).loc["sgld-paper", "bad"]
    assert row.tolist() == pytest.approx([final.mean(), 4.3027 * final.std(ddof=1) / 3**0.5], 1e-4)
    assert f"{final.mean():.1f} ±" in out
    assert imread(tmp_path / "langevin.png").std() > 0


def test_reproduce_approximation_shows_polynomial_regret(run, tmp_path, monkeypatch):
    monkeypatch.setattr(approximation_figure, "CLOSE_SAMPLERS", {"exact": "Exact"})
    monkeypatch.setattr(approximation_figure, "ALPHAS", (0.5,))
    assert run("reproduce", "approximation", "--out", tmp_path, "--horizon", 5000)[0] == 0
    final = pandas.read_csv(tmp_path / "approximation.csv", index_col=[0, 1]).loc["Example 1"]
    # The worse arm is pulled with chance n^-alpha, so that n = (1.5 t)^(2/3).
    regret, band, exponent = final.loc["alpha = 0.5"]
    assert regret == pytest.approx(7500 ** (2 / 3), abs=2 * band)
    assert exponent == pytest.approx(2 / 3, abs=0.05)
    assert final.loc["Exact", "regret"] < regret / 10
    assert imread(tmp_path / "approximation.png").std() > 0


COINS = (
    "import ppl_bandits as pb\n"
    "print('loading')\n"
    "model, arms = pb.families.Bernoulli(), ['[bold]a[/]', 7]\n"
    "def scenario(): return pb.envs.Bernoulli([0.1, 0.9])\n"
)


def test_diagnose_passes_with_status_0_and_writes_its_files(run, tmp_path):
    (tmp_path / "coins.py").write_text(COINS)
    files = ["--html", tmp_path / "new" / "a.html", "--netcdf", tmp_path / "a.nc"]
    status, out, _ = run("diagnose", tmp_path / "coins.py", "--sampler", "exact", *files)
    assert status == 0 and "PASS" in out and "[bold]a[/]" in out
    assert "data:image/png" in (tmp_path / "new" / "a.html").read_text("utf-8")
    assert xarray.open_datatree(tmp_path / "a.nc")["posterior"]["rate"].shape == (20, 250, 2)


@pytest.mark.parametrize(("samplers", "status"), [("exact,laplace", 0), ("laplace,exact", 1)])
def test_compare_exits_by_its_first_sampler(run, tmp_path, samplers, status):
    (tmp_path / "coins.py").write_text(COINS)
    options = ["--samplers", samplers, "--horizon", 10, "--runs", 2, "--html", tmp_path / "a.html"]
    code, out, _ = run("compare", tmp_path / "coins.py", "--json", *options)
    result = json.loads(out)
    assert (code, result["ok"]) == (status, status == 0)
    fidelity = {row["sampler"]: row["fidelity"] for row in result["table"]}
    assert fidelity == {"exact": "pass", "laplace": "fail"}


def test_simulate_runs_a_model_file_and_keeps_labels_as_text(run, tmp_path):
    path = tmp_path / "my $model_$.py"
    path.write_text(
        "import ppl_bandits as pb\n"
        "model = pb.families.Bernoulli()\n"
        "arms = ['[bold]a[/]', 7]\n"
        "def scenario(): return pb.envs.Bernoulli([0.1, 0.9])\n"
    )
    status, out, _ = run("simulate", path, "--sampler", "exact", "--runs", 1, "--out", tmp_path)
    assert status == 0
    assert "[bold]a[/]" in out
    pulls = xarray.load_dataset(tmp_path / "regret.nc").pulls
    assert pulls.sel(arm="7") > 950
    last = pandas.read_csv(tmp_path / "regret.csv")["regret"].iloc[-1]
    assert last == pytest.approx(0.8 * pulls[0, 0].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "defines no `model`"),
        ("\nmodel = 1 / 0", "line 2: ZeroDivisionError"),
        ("def model(:", "SyntaxError"),
        ("def model(reward): pass", "needs `arms`"),
        ("model = 1\ndef scenario(): return [0.5]", "must return an environment"),
        ("arms = 2\ndef model(context, reward): pass", "takes 'context'"),
    ],
)
def test_a_bad_model_file_gets_one_line_that_names_the_cause(run, tmp_path, source, cause):
    (tmp_path / "model.py").write_text(source)
    status, _, error = run("simulate", tmp_path / "model.py")
    assert status == 2
    assert cause in error and error.count("\n") == 1


def test_the_command_starts_without_jax():
    script = "import sys, ppl_bandits.cli; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_second_run_reuses_compiled_code(tmp_path, new_user):
    model = tmp_path / "coins.py"
    model.write_text("import ppl_bandits as pb\nmodel, arms = pb.families.Bernoulli(), 2")
    command = [Path(sys.executable).with_name("ppl-bandits"), "simulate", model, "--sampler=exact"]
    env = new_user | {"JAX_LOG_COMPILES": "1"}
    first, second = (subprocess.run(command, env=env, capture_output=True, text=True) for _ in "12")
    hit = "cache hit for 'jit_advance'"
    assert hit not in first.stderr and hit in second.stderr
    assert first.returncode == 0 and first.stdout == second.stdout
