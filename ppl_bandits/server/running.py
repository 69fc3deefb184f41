"""Starts the workers under uvicorn, and makes the app in each."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.config import STARTUP_FAILURE

from ppl_bandits.errors import InputError, InputTypeError, SamplerError
from ppl_bandits.server import logs
from ppl_bandits.server.access import Tokens

if TYPE_CHECKING:
    from fastapi import FastAPI

    from ppl_bandits.agent.agent import Agent

# The workers share a private folder: for their metrics, and for a file that says how starting went.
_FOLDER, _URL = "PROMETHEUS_MULTIPROC_DIR", "PPL_BANDITS_SERVING_AT"
_READY, _REFUSED, _CRASHED = "ready", "refused", "crashed"
# A long call can keep a worker from answering its supervisor. But that also waits so long for one
# which dies while it is being asked.
_STUCK_SECONDS, _STOP_SECONDS = 20, 30
_REFUSALS = InputError, InputTypeError, OSError, ModuleNotFoundError, SamplerError

_log = logging.getLogger(__name__)


def run(factory: str, host: str, port: int, workers: int) -> None:
    """Serve until told to stop. `factory` names a function that calls `worker`."""
    Tokens.of(os.environ).check(host)
    port = _free_port(host, port)
    # uvicorn stops cleanly, and then passes the signal on.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="ppl-bandits-") as folder:
        os.environ[_FOLDER] = folder
        os.environ[_URL] = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        try:
            uvicorn.run(
                factory,
                factory=True,
                host=host,
                port=port,
                workers=workers,
                ws="none",
                lifespan="on",
                log_config=logs.CONFIG,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=_STOP_SECONDS,
                timeout_worker_healthcheck=_STUCK_SECONDS,
            )
        finally:
            for name, error in (_REFUSED, InputError), (_CRASHED, RuntimeError):
                if (path := Path(folder, name)).exists():
                    raise error(path.read_text("utf-8")) from None


def _free_port(host: str, port: int) -> int:
    """So that one in use is refused at once, and not after warming up."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as probe:
        return probe.getsockname()[1]


def worker(open_agent: Callable[[], "Agent"]) -> "FastAPI":
    """A worker takes no connection until this has returned, by when it is warm."""
    folder = Path(os.environ[_FOLDER])
    if parent := multiprocessing.parent_process():
        threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    # uvicorn's own handlers would wait for the opening, which can take minutes.
    stops = signal.SIGINT, signal.SIGTERM
    handlers = [signal.signal(number, lambda *_: sys.exit(0)) for number in stops]
    try:
        app = _warm_app(open_agent, folder)
    except Exception as error:
        if (folder / _READY).exists():
            # It replaces one that died, so the others go on, and it is started again.
            _log.error("A worker could not start. %s", error)
            sys.exit(1)
        is_refusal = isinstance(error, _REFUSALS)
        text = str(error) if is_refusal else f"A worker could not start.\n{traceback.format_exc()}"
        (folder / (_REFUSED if is_refusal else _CRASHED)).write_text(text, "utf-8", "replace")
        # Python takes a while to wind up, during which it would not answer its supervisor.
        (os._exit if parent else sys.exit)(STARTUP_FAILURE)
    for number, handler in zip(stops, handlers, strict=True):
        signal.signal(number, handler)
    # Python would pause requests to go through all that starting has left.
    gc.collect()
    gc.freeze()
    (folder / _READY).touch()
    _log.info("Worker %d is serving at %s", os.getpid(), os.environ[_URL])
    return app


def _warm_app(open_agent: Callable[[], "Agent"], folder: Path) -> "FastAPI":
    from ppl_bandits.server import routes
    from ppl_bandits.server.metrics import Metrics
    from ppl_bandits.server.notices import Notices

    metrics = Metrics(folder)
    notices = Notices(folder, metrics)
    return routes.app_of(open_agent(), Tokens.of(os.environ), metrics, notices)


def _end_with(parent: multiprocessing.process.BaseProcess) -> None:
    """If that is killed, its workers must not keep the port from the next one."""
    parent.join()
    os._exit(1)
