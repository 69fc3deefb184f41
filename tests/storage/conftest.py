import pytest

from ppl_bandits.agent.stored import checkpointing
from tests.storage import databases


@pytest.fixture(params=databases.KINDS)
def storage(request, tmp_path):
    with databases.empty(request.param, tmp_path) as found:
        yield found


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpointing, "_FEWEST_EVENTS", 8)
