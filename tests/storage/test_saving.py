"""Saving and loading, and every operation mixed with them."""

import json
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.agent.access import snapshot
from ppl_bandits.storage import parts, state
from tests.agent.test_agent import ARMS, clicks, future
from tests.agent.test_arm_changes import changed
from tests.agent.test_serving import Alternating
from tests.checks import SIGMAS, assert_follows

resource = pytest.importorskip("resource")
ROOT = Path(__file__).parents[2]


def play(agent, rounds):
    chosen = []
    for t in rounds:
        chosen.append(agent.select())
        agent.update(chosen[-1], np.sin(t))
    return chosen


RESUME_AND_BE_KILLED = """
import resource, signal, sys
import tests.conftest, ppl_bandits as pb
from tests.storage.test_saving import play
agent = pb.Agent.load(sys.argv[1])
print(play(agent, range(200, 400)), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
agent.save(sys.argv[1])
"""


def test_a_new_process_carries_on_and_its_death_while_saving_harms_nothing(tmp_path):
    path, agent = tmp_path / "agent.zip", pb.Agent(pb.families.Gaussian(), 2, seed=0)
    play(agent, range(200))
    agent.save(path)
    before, unbroken = path.read_bytes(), play(agent, range(200, 400))
    command = [sys.executable, "-c", RESUME_AND_BE_KILLED, path]
    child = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert child.stdout.strip() == str(unbroken), child.stderr
    assert child.returncode == -signal.SIGXFSZ
    assert [draft.stat().st_size for draft in tmp_path.glob(".*.tmp")] == [3000]
    assert path.read_bytes() == before
    replicas = [play(pb.Agent.load(path, seed=seed), range(200, 400)) for seed in (1, 1, 2)]
    assert unbroken != replicas[0] == replicas[1] != replicas[2]


@pytest.fixture
def path(tmp_path):
    changed().save(tmp_path / "agent.zip")
    return tmp_path / "agent.zip"


def test_a_full_disk_leaves_the_previous_file_and_no_draft(path):
    agent, allowed = clicks(), resource.getrlimit(resource.RLIMIT_FSIZE)
    agent.save(path.with_name("compiled"))
    path.with_name("compiled").unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, allowed[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            agent.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, allowed)
    assert list(path.parent.iterdir()) == [path]
    assert future(pb.Agent.load(path)) == future(changed())


def test_saving_keeps_a_link_and_the_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    clicks().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert pb.Agent.load(path).arms == ARMS


def test_damage_is_reported_or_harmless(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    expected, reported = changed().draw(seed=0), 0
    for place in [0, *rng.integers(len(whole), size=60)]:
        flipped = whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(pb.Agent.load(path).draw(seed=0), expected)
            except ValueError as error:
                reported += "is damaged" in str(error)
                assert "is damaged" in str(error)
    assert reported > 100


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["agent.json"])
    change(document, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"agent.json": json.dumps(document)}).items():
            archive.writestr(name, content)


def pickled(document, members):
    with tempfile.TemporaryFile() as file:
        np.save(file, np.array([print], object))
        file.seek(0)
        members["0.npy"] = file.read()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d, _: d.update(version=4), "format 4.*Upgrade"),
        (lambda d, _: d.pop("arms"), "damaged: it lacks 'arms'"),
        (lambda d, _: d["sampler"].update(name="__import__"), "Pass it again"),
        (pickled, "damaged.*allow_pickle"),
    ],
)
def test_a_file_that_we_did_not_write_is_refused(path, change, cause):
    rewrite(path, change)
    with pytest.raises(ValueError, match=cause):
        pb.Agent.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda d, _: d["state"]["sampler"].pop(),
        lambda d, _: d["state"].update(revision=state.REVISION - 1),
    ],
)
def test_a_state_of_another_shape_is_rebuilt_from_the_rows(path, change):
    rewrite(path, change)
    with pytest.warns(UserWarning, match="starts again"):
        agent = pb.Agent.load(path)
    assert_follows(agent.draw(size=3000)[:, 1], stats.beta(3, 7))


def sales(prior_sd=1.0, noise_sd=1.0, worth=1.0, name="w"):
    def model(context, reward, base):
        w = numpyro.sample(name, dist.Normal(0, prior_sd).expand([2]).to_event(1))
        with numpyro.handlers.mask(mask=reward["sold"] == 1):
            numpyro.sample(
                "amount", dist.Normal(base + context @ w, noise_sd), obs=reward["amount"]
            )
        numpyro.deterministic("value", worth * (base + context @ w))

    return model


class Walk:
    """A sampler of a user's own, which keeps a key."""

    def init(self, key, target):
        return key

    def observe(self, key, state, target, rows, new):
        return jax.random.fold_in(state, rows.total)

    def draw(self, key, state, target, rows):
        state, own = jax.random.split(state)
        return state, jax.random.normal(own, (target.dim,)), {}


OWN = {"model": sales(), "sampler": Walk(), "policy": Alternating()}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "agent.zip"
    agent = pb.Agent(**OWN, arms=["007", 7], arm_params={"base": [1, 2]}, seed=0)
    agent.save(path)
    agent = pb.Agent.load(path, **OWN)
    rewards = {"sold": np.arange(500) == 1, "amount": np.where(np.arange(500) == 1, 3, np.nan)}
    agent.update_batch([7] * 500, rewards, [{"y": 1, "x": 2}] * 500)
    agent.select({"x": 0, "y": 1})
    agent.save(path)
    return agent, path


def test_a_users_own_parts_are_passed_again(own):
    agent, path = own
    for missing in OWN:
        with pytest.raises(ValueError, match=f"saved with the {missing}.*Pass it again"):
            pb.Agent.load(path, **OWN | {missing: None})
    loaded = pb.Agent.load(path, **OWN)
    np.testing.assert_array_equal(loaded.draw({"x": 0, "y": 1}), agent.draw([1, 0]))
    assert loaded.select([1, 0]) == 7


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (sales(prior_sd=1.05), "its prior is different"),
        (sales(noise_sd=1.05), "its likelihood is different"),
        (sales(worth=1.05), "its value is different"),
        (sales(name="v"), "its latent sites are {'v': \\(2,\\)}"),
        (lambda reward, base: None, "it takes \\['reward'\\]"),
        (pb.families.Gaussian(), "that was model"),
    ],
)
def test_another_model_is_refused(own, model, cause):
    with pytest.raises(pb.ModelError, match=f"not the model.*{cause}.*refit=True"):
        pb.Agent.load(own[1], **OWN | {"model": model})


def test_rows_can_be_refitted_under_another_prior(path):
    assert future(pb.Agent.load(path, pb.families.Bernoulli())) == future(changed())
    with pytest.raises(pb.ModelError, match="its beta was 1.0"):
        pb.Agent.load(path, pb.families.Bernoulli(beta=9))
    agent = pb.Agent.load(path, pb.families.Bernoulli(beta=9), refit=True)
    assert_follows(agent.draw(size=3000)[:, 1], stats.beta(3, 15))


BUILT_IN = [
    pb.samplers.SGLD(batch_size=64, gamma=np.float32(0.5), plain=True),
    pb.samplers.PaperSGLD(m=1, L=2, nu=1),
    pb.samplers.NUTS(steps=2, max_tree_depth=(5, 6)),
    pb.samplers.Kernel(numpyro.infer.BarkerMH, warmup=9, dense_mass=True),
    pb.policies.UCB(horizon=9),
]


@pytest.mark.parametrize("part", BUILT_IN, ids=lambda part: type(part).__name__)
def test_built_in_parts_are_saved_as_a_name_and_options(part):
    package = pb.policies if isinstance(part, pb.Policy) else pb.samplers
    rebuilt = parts.rebuild(json.loads(json.dumps(parts.describe(part, package))), package, "")
    assert rebuilt == part and vars(rebuilt) == vars(part)


LABELS = st.sampled_from([*ARMS, 0, 1, "1"])


class Experiments(RuleBasedStateMachine):
    """One agent never stops, one is saved and looked at, and a dict keeps the true counts."""

    def __init__(self):
        super().__init__()
        self.steady, self.restarted = clicks(), clicks()
        self.counts, self.removed = {arm: [0, 0] for arm in ARMS}, set()

    def both(self, call):
        result = call(self.steady)
        assert call(self.restarted) == result
        return result

    @property
    def present(self):
        return [arm for arm in self.counts if arm not in self.removed]

    @rule(data=st.data(), size=st.integers(0, 300))
    def decide(self, data, size):
        among = data.draw(st.lists(st.sampled_from(self.present), min_size=1, unique=True))
        assert self.both(lambda agent: agent.select(among=among)) in among
        assert set(self.both(lambda agent: agent.select_batch(size=size, among=among))) <= {*among}
        assert set(self.both(lambda agent: agent.rank())) == set(self.present)

    @rule(
        rows=st.lists(
            st.tuples(LABELS, st.sampled_from([0, 1, 1, 0, 2]), st.integers(0, 50)),
            min_size=1,
            max_size=4,
        )
    )
    def learn(self, rows):
        arms, rewards, counts = zip(*rows, strict=True)
        if 2 in rewards or set(arms) - set(self.counts):
            with pytest.raises(ValueError, match="not an arm|outside the support"):
                self.restarted.update_batch(arms, rewards, counts=counts)
            return
        self.both(lambda agent: agent.update_batch(arms, rewards, counts=counts))
        for arm, reward, count in rows:
            self.counts[arm][reward] += count

    @rule(data=st.data(), reward=st.integers(0, 1))
    def learn_one(self, data, reward):
        arm = data.draw(st.sampled_from(list(self.counts)))
        self.both(lambda agent: agent.update(arm, reward))
        self.counts[arm][reward] += 1

    @rule(label=LABELS)
    def add(self, label):
        if label not in self.present:
            self.both(lambda agent: agent.add_arm(label))
            self.counts.setdefault(label, [0, 0])
            self.removed.discard(label)

    @precondition(lambda self: len(self.present) > 1)
    @rule(data=st.data())
    def remove(self, data):
        label = data.draw(st.sampled_from(self.present))
        self.both(lambda agent: agent.remove_arm(label))
        self.removed.add(label)

    @rule()
    def restart(self):
        with tempfile.TemporaryDirectory() as folder:
            self.restarted.save(Path(folder, "agent"))
            self.restarted = pb.Agent.load(Path(folder, "agent"))

    @rule()
    def look(self):
        summary = self.restarted.summary(draws=256)
        assert sum(self.restarted.probabilities(draws=10).values()) == pytest.approx(1)
        for arm, pulls, mean in zip(self.present, summary["pulls"], summary["mean"], strict=True):
            law = stats.beta(1 + self.counts[arm][1], 1 + self.counts[arm][0])
            assert pulls == sum(self.counts[arm])
            assert abs(mean - law.mean()) < SIGMAS * law.std() / 16

    @invariant()
    def the_arms_are_those_added_and_not_removed(self):
        assert self.steady.arms == self.restarted.arms == self.present


TestExperiments = Experiments.TestCase
TestExperiments.settings = settings(max_examples=12, stateful_step_count=25)


def test_rows_keep_their_arms_though_the_model_takes_none(tmp_path):
    def slope(arm_context, reward):
        w = numpyro.sample("w", dist.Normal(0, 3))
        numpyro.sample("reward", dist.Normal(w * arm_context, 1), obs=reward)

    agent, arms = pb.Agent(slope, 3, seed=0), np.arange(600) % 3
    agent.update_batch(arms, 1.0 * arms, arm_context=1.0 * arms)
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", slope)
    loaded.decay(0.9)
    history = snapshot(loaded)[1].history
    np.testing.assert_allclose([history.masses, history.mean_rewards], [[180] * 3, [0, 1, 2]])


def with_a_special_case(shift):
    def model(context, reward):
        mean = numpyro.sample("mean", dist.Normal(0, 10))
        numpyro.sample("reward", dist.Normal(mean + shift * (context == 7), 1), obs=reward)

    return model


def test_an_edit_that_only_a_rare_row_shows_is_learnt_on_loading(tmp_path):
    agent, rewards = pb.Agent(with_a_special_case(0), 1, seed=0), np.sin(np.arange(1000.0))
    agent.update_batch([0] * 1000, rewards, np.where(np.arange(1000) == 1, 7.0, 0.5))
    agent.save(path := tmp_path / "agent.zip")
    same, edited = (pb.Agent.load(path, with_a_special_case(x)) for x in (0, 500))
    np.testing.assert_array_equal(same.draw(0.5), agent.draw(0.5))
    served = snapshot(edited)[1].served_draws(np.random.default_rng(0), 256)
    assert served.mean() == pytest.approx(rewards.mean() - 0.5, abs=SIGMAS * (2 / 256_000) ** 0.5)
