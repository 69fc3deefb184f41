"""The log, and the warnings of all workers, which the status page shows."""

import json
import logging
import os
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppl_bandits._utils._files import replacing
from ppl_bandits.errors import SamplerWarning
from ppl_bandits.server.metrics import Metrics
from ppl_bandits.service.page import Notice

_KEPT, _SHOWN_SECONDS, _REPEAT_SECONDS, _LONGEST = 10, 3600, 60, 1000

_log = logging.getLogger(__name__)


class Notices:
    """From now on, every warning of this process is counted, logged and kept in `folder`."""

    def __init__(self, folder: Path, metrics: Metrics) -> None:
        self._folder, self._metrics, self._lock = folder, metrics, threading.Lock()
        self._own: dict[str, Notice] = {}
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = self._note  # type: ignore[assignment]

    def _note(self, message: Warning | str, category: type[Warning], *where: Any) -> None:
        is_of_sampler, now = issubclass(category, SamplerWarning), time.time()
        (self._metrics.sampler_warnings if is_of_sampler else self._metrics.other_warnings).inc()
        text = str(message)[:_LONGEST]
        with self._lock:
            if text in self._own and now - self._own[text].time < _REPEAT_SECONDS:
                return
            _log.warning("%s", text)
            self._own[text] = Notice(now, text, is_of_sampler)
            self._own = {x.text: x for x in sorted(self._own.values())[-_KEPT:]}
            # A warning must not become an error in the code that raised it.
            with suppress(OSError), replacing(self._folder / f"{os.getpid()}.notices") as file:
                file.write(json.dumps([*self._own.values()]).encode())

    def latest(self) -> list[Notice]:
        """Those of the last hour, with the latest first."""
        lists = (json.loads(path.read_bytes()) for path in self._folder.glob("*.notices"))
        found = {x.text: x for x in sorted(Notice(*fields) for own in lists for fields in own)}
        recent = [x for x in found.values() if time.time() - x.time < _SHOWN_SECONDS]
        return sorted(recent, reverse=True)[:_KEPT]
