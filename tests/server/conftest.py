import pytest

from tests.server.processes import serving

TOKEN, ADMIN_TOKEN = "sesame-for-clients", "sesame-for-changes"
MARKUP = '<img src=x onerror="window.hacked=1">\n"}'

MODEL = f"""
import numpyro
import numpyro.distributions as dist

arms = ["red", "blue", {MARKUP!r}]
arm_params = {{"price": [1.0, 2.0, 1.0]}}
categories = {{"country": 3}}
example = {{"context": {{"country": "de", "age": 0.5}}}}
timeout, default_reward, floor = 3600, 0, 0.03


def model(context, reward, levels, price):
    base = numpyro.sample("base", dist.Normal(0, 1).expand([levels["country"]]).to_event(1))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    chance = dist.Bernoulli(logits=base[context["country"]] + slope * context["age"])
    numpyro.deterministic("value", price * chance.mean)
    numpyro.sample("reward", chance, obs=reward)
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A contextual model behind both tokens. Its `client` sends the first."""
    (folder := tmp_path_factory.mktemp("shop")).joinpath("shop.py").write_text(MODEL)
    tokens = {"PPL_BANDITS_TOKEN": TOKEN, "PPL_BANDITS_ADMIN_TOKEN": ADMIN_TOKEN}
    with serving(folder, "shop.py", **tokens) as server:
        server.client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield server
        assert "sesame" not in server.log and "Traceback" not in server.log
