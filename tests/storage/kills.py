"""Writers that are killed at random moments, and an audit of what they had been told was stored."""

import json
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import ppl_bandits as pb
from ppl_bandits.agent.stored import checkpointing
from tests.storage.databases import execute

TIMEOUT = 1.0


def opened(storage):
    options = {"timeout": TIMEOUT, "default_reward": 0, "floor": 0.01, "storage": storage}
    return pb.Agent(pb.families.Gaussian(), ["a", "b"], sampler="exact", **options)


def write_until_killed(storage, diary, seed):
    """Each line of the diary is written after a call has returned, apart from "updating"."""
    checkpointing._FEWEST_EVENTS = 200
    agent, file = opened(storage), os.open(diary, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*line):
        os.write(file, f"{json.dumps(line)}\n".encode())

    def work(rng):
        while True:
            for _ in range(4):
                note("decided", *agent.decide()[:2])
            # All writers go for the same decisions, whoever made them.
            for id in agent.waiting()["id"][-4:-1]:
                if agent.report(id, reward := rng.normal()):
                    note("reported", id, reward)
            note("updating")
            agent.update("rows", 1.0)
            note("updated")
            note("expired", agent.expire())
            with suppress(ValueError):
                (agent.remove_arm if rng.random() < 0.5 else agent.add_arm)(int(rng.integers(3)))

    def or_die(rng):
        try:
            work(rng)
        except BaseException as error:
            note("failed", repr(error))
            os._exit(1)

    with ThreadPoolExecutor(2) as threads:
        threads.map(or_die, np.random.default_rng(seed).spawn(2))


def kill_writers(storage, folder, kills, writers=3):
    """Returns the lines of all their diaries."""
    first = opened(storage)
    first.add_arm("rows")
    first.remove_arm("rows")
    context, rng = multiprocessing.get_context("forkserver"), np.random.default_rng(0)
    context.set_forkserver_preload([__name__, "ppl_bandits.agent.stored.opening"])

    def started(number):
        diary = folder / f"{number}.diary"
        process = context.Process(target=write_until_killed, args=(storage, diary, number))
        process.start()
        return process, diary

    running = [started(number) for number in range(writers)]
    try:
        for number in range(writers, kills + 1):
            process, diary = running.pop(0)
            # Most die at work, and the rest while they open the agent.
            while number % 8 and not (diary.exists() and diary.stat().st_size):
                assert process.is_alive()
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.4))
            assert process.is_alive(), diary.read_text()[-500:]
            process.kill()
            running += [started(number)] if number < kills else []
        time.sleep(1)
    finally:
        for process, _ in running:
            process.kill()
            process.join()
    # A line that lacks its end was cut short.
    texts = [path.read_text().split("\n")[:-1] for path in folder.glob("*.diary")]
    return [json.loads(line) for lines in texts for line in lines]


def audit(storage, lines):
    """Returns how many of each kind of line there were."""
    kinds, agent = Counter(line[0] for line in lines), opened(storage)
    assert not kinds["failed"]
    agent.expire(time.time() + 2 * TIMEOUT)
    log = agent.log().set_index("id")
    assert log.index.is_unique and agent.waiting().empty
    decided = {id: arm for kind, id, arm in (x for x in lines if x[0] == "decided")}
    assert log["arm"][list(decided)].tolist() == list(decided.values())
    reported = {id: reward for kind, id, reward in (x for x in lines if x[0] == "reported")}
    assert len(reported) == kinds["reported"] > 0
    assert log["reward"][list(reported)].tolist() == list(reported.values())
    assert sum(x[1] for x in lines if x[0] == "expired") <= (log["status"] == "expired").sum()

    assert execute(storage, "DELETE FROM ppl_bandits_checkpoints RETURNING 1")
    for learner in (agent, opened(storage)):
        labels, history = learner._now.setup.arms.labels, learner._now.bandit.history
        for label, pulls, total in zip(labels, history.pulls, history.reward_sums, strict=True):
            own = log["reward"][log["arm"] == label]
            if label == "rows":
                assert kinds["updated"] <= pulls <= kinds["updating"]
            else:
                assert pulls == len(own) and abs(total - own.sum()) < 1e-6
    return kinds
