"""The service's log, on the standard error stream. Requests are not logged."""

import logging
from typing import Any


class _AsText(logging.Formatter):
    """A message may quote a client, who must not be able to forge a line or steer a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return "\n    ".join(x if x.isprintable() else ascii(x)[1:-1] for x in lines)


CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"text": {"()": _AsText, "fmt": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "text"}},
    "loggers": {
        name: {"handlers": ["stderr"], "level": level, "propagate": False}
        for name, level in {"ppl_bandits": "INFO", "uvicorn": "WARNING"}.items()
    },
}
