"""What the package must ask of JAX and of the system, and how the command reports its faults."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import ppl_bandits as pb
from benchmarks import truth
from ppl_bandits.cli import simulate


def test_every_matrix_product_asks_for_full_precision(tmp_path):
    def model(context, reward):
        truth.logistic(context, reward)

    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        agent = pb.Agent(model, 2, seed=0)
        agent.update_batch([0] * 40, [1] * 40, np.random.default_rng(0).normal(size=(40, 3)))
    finally:
        jax.config.update("jax_dump_ir_to", "")
    lines = [line for path in tmp_path.glob("*.mlir") for line in path.read_text().splitlines()]
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_users_jax_options_reach_workers():
    agent = pb.Agent(pb.families.Gaussian(), 2, sampler="exact", seed=0)

    def regret(**options):
        world = pb.envs.Gaussian([0, 0.1])
        return pb.simulate(agent, world, horizon=50, runs=2, seed=0, **options).regret.values

    usual = regret()
    with jax.threefry_partitionable(False), ThreadPoolExecutor(1) as executor:
        here, there = regret(), regret(executor=executor)
    assert (here == there).all() and (here != usual).any()


def test_a_save_reaches_the_disk_with_its_folder(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "agent"

    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    pb.Agent(pb.families.Gaussian(), 2, sampler="exact").save(path)
    assert synced == [(False, False), (True, True)]


def test_a_damaged_compilation_cache_costs_only_compiling(tmp_path, new_user):
    model = tmp_path / "model.py"
    model.write_text("import jax\nprint(jax.jit(lambda x: x * 7)(6))\nraise SystemExit\n")
    command = sys.executable, "-c", "from ppl_bandits.cli import main; main()", "simulate", model
    env = new_user | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def said():
        return subprocess.run(command, env=env, capture_output=True).stderr

    assert said() == b"42\n"
    (entry,) = tmp_path.glob("ppl-bandits/*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert said() == b"42\n" and entry.stat().st_size > 100


@pytest.mark.parametrize("fault", [ValueError, TypeError, KeyError])
def test_a_fault_of_ours_is_not_reported_as_bad_input(fault, run, monkeypatch):
    def broken(*given, **options):
        raise fault("shapes do not match")

    monkeypatch.setattr(simulate, "run", broken)
    status, _, said = run("simulate", __file__)
    assert status == 70 and "Traceback" in said and "shapes do not match" in said
