"""When a stored agent writes a checkpoint, and which ones suit it when it is opened."""

import hashlib
import math
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ppl_bandits import forgetting, samplers
from ppl_bandits.agent.experiment import Experiment
from ppl_bandits.agent.saved import saving
from ppl_bandits.errors import InputError, StorageError
from ppl_bandits.storage import archive, parts, plain
from ppl_bandits.storage.ledger import Contents

if TYPE_CHECKING:
    from ppl_bandits.storage.stored_ledger import Store

# A checkpoint costs in proportion to its rows, so one is written when they have grown by a share.
_GROWTH, _FEWEST_EVENTS = 0.1, 5000


def _hashed(data: Any) -> str:
    return hashlib.sha256(plain.as_text(plain.plain(data)).encode()).hexdigest()[:16]


def options_of(fresh: Experiment) -> str:
    """A hash of the options that shape what a new agent will learn."""
    setup = fresh.setup
    shaping = [
        parts.describe(setup.sampler, samplers, gamma=None),
        setup.forget and parts.describe(setup.forget, forgetting),
        [setup.terms.timeout, setup.terms.default_reward, setup.require],
        [fresh.categories, fresh.example, setup.defaults, setup.model.data_arguments],
        [setup.is_float64, archive.VERSION],
    ]
    return _hashed(shaping)


def _work(now: Experiment) -> int:
    """A measure of what has been learnt, since one event may hold many rows."""
    history = (now.matured or now.running).history
    return now.learnt + history.total


class Checkpoints:
    """Those of one process's model and `options`."""

    def __init__(self, store: "Store", options: str) -> None:
        self._store, self._options, self._lock = store, options, threading.Lock()
        self._due_at, self._events = float(_FEWEST_EVENTS), -1

    def label(self, now: Experiment) -> str:
        """The model counts by its trace, in which the smallest edit shows."""
        digest, family = now.running.model.density.digest, now.setup.family
        return f"{self._options} {_hashed(digest.value.hex() if digest else str(family))}"

    def documents(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those for these options, with their labels, and the latest first."""
        from ppl_bandits.storage import checkpoints

        for label in checkpoints.listed(self._store):
            if label.startswith(self._options):
                with tempfile.TemporaryFile() as file:
                    checkpoints.read(self._store, label, file)
                    try:
                        document = archive.read(file, "A checkpoint")
                    except InputError as error:
                        warnings.warn(f"{error} It is not used.", stacklevel=1)
                        continue
                yield label, document

    def begin_at(self, now: Experiment, contents: Contents) -> None:
        """The next is due once enough has been added to this."""
        size = now.size + len(contents.waiting) + len(contents.settled)
        self._due_at = _work(now) + max(_GROWTH * size, _FEWEST_EVENTS)
        self._events = now.learnt

    def claim(self, now: Experiment) -> bool:
        """Whether one is due, in which case the caller is to write it."""
        if now.awaits_shapes or now.bandit is None or _work(now) < self._due_at:
            return False
        with self._lock:
            is_first, self._due_at = self._due_at < math.inf, math.inf
        return is_first

    def write(self, now: Experiment, contents: Contents) -> None:
        """Unless another process has just written one. A failure loses nothing."""
        from ppl_bandits.storage import checkpoints

        try:
            label = self.label(now)
            latest = checkpoints.listed(self._store).get(label, -1)
            if self._events >= 0 and 2 * latest > self._events + now.learnt:
                return
            with tempfile.TemporaryFile() as file:
                unseeded = now._replace(streams=now.streams._replace(is_seeded=False))
                archive.write(file, saving.document(unseeded, contents))
                file.seek(0)
                checkpoints.write(self._store, label, now.learnt, file)
        except (StorageError, OSError) as error:
            warnings.warn(
                f"No checkpoint was written, so opening will take longer. {error}", stacklevel=1
            )
        finally:
            self.begin_at(now, contents)
