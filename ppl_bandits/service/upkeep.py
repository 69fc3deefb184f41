"""The thread that learns what has been stored, and expires what has waited too long."""

import logging
import threading
import time
from collections.abc import Callable

from ppl_bandits.agent.access import experiment_of
from ppl_bandits.agent.agent import Agent
from ppl_bandits.errors import StorageError

_LOOK_EVERY, _EXPIRE_EVERY = 0.2, 1.0
# Under load it rests for a multiple of the time that it took, since a batch of rewards costs
# little more to learn than one does.
_REST, _LONGEST_REST = 8, 0.1
_STOP_SECONDS = 10

_log = logging.getLogger(__name__)


class Upkeep:
    """`failure` is the error that its last turn ended in, if any.

    After each turn that succeeds, `on_caught_up` is told the time by which all had been learnt.
    """

    def __init__(self, agent: Agent, on_caught_up: Callable[[float], None]) -> None:
        self._agent, self._on_caught_up = agent, on_caught_up
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="upkeep", daemon=True)
        self._expired_at, self._is_warm = 0.0, experiment_of(agent).bandit is not None
        self.failure: Exception | None = None

    def start(self) -> None:
        self._on_caught_up(time.time())
        self._thread.start()

    def wake(self) -> None:
        """There is something to learn."""
        self._woken.set()

    def stop(self) -> None:
        """All that it has yet to learn is stored, so it need not finish."""
        self._stopped.set()
        self._woken.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._woken.clear()
            began = time.monotonic()
            try:
                self._turn()
            except Exception as error:
                if type(error) is not type(self.failure):
                    is_fault = not isinstance(error, StorageError)
                    _log.error("Nothing is being learnt. %s", error, exc_info=is_fault)
                self.failure = error
            else:
                if self.failure is not None:
                    _log.info("Learning has resumed.")
                self.failure = None
            self._stopped.wait(min(_REST * (time.monotonic() - began), _LONGEST_REST))
            self._woken.wait(_LOOK_EVERY)

    def _turn(self) -> None:
        began = time.time()
        self._agent.sync()
        if time.monotonic() - self._expired_at > _EXPIRE_EVERY:
            self._agent.expire()
            self._expired_at = time.monotonic()
        self._on_caught_up(began)
        # A model's shapes may be unknown until the first request.
        if not self._is_warm and experiment_of(self._agent).bandit is not None:
            self._is_warm = True
            self._agent.warm_up()
