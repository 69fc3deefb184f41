"""What every request passes through: the rules of access, the answers to errors, and a clock."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response

from ppl_bandits.errors import (
    ConflictError,
    InputError,
    InputTypeError,
    SamplerError,
    StorageError,
    UnknownError,
)
from ppl_bandits.server import access
from ppl_bandits.server.bodies import answer
from ppl_bandits.server.metrics import Metrics

_STATUSES = {
    UnknownError: 404,
    ConflictError: 409,
    InputError: 422,
    InputTypeError: 422,
    StorageError: 503,
    SamplerError: 500,
}
_LONGEST_REASON = 2000
_ALWAYS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_BY_STATUS = {401: {"WWW-Authenticate": 'Basic realm="ppl-bandits"'}, 503: {"Retry-After": "1"}}

_log = logging.getLogger(__name__)


def _refused(status: int, reason: str) -> Response:
    # A reason may quote the request.
    text = reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
    return answer({"detail": text}, status, _BY_STATUS.get(status))


def _explained(error: Exception) -> Response:
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return _refused(status, str(error))
    _log.error("A request failed.", exc_info=error)
    return _refused(500, "This is a fault in ppl-bandits or in the model. The log has its cause.")


class Gate:
    """ASGI middleware."""

    def __init__(
        self, app: Callable[..., Awaitable[None]], tokens: access.Tokens, metrics: Metrics
    ) -> None:
        self._app, self._tokens, self._metrics = app, tokens, metrics

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.perf_counter(), 0

        async def send_with_headers(message: Any) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], message["headers"] + _ALWAYS
            await send(message)

        headers = dict(scope["headers"])
        if refusal := access.refusal(self._tokens, scope["method"], scope["path"], headers):
            await _refused(*refusal)(scope, receive, send_with_headers)
        else:
            try:
                await self._app(scope, receive, send_with_headers)
            except Exception as error:
                if status:
                    raise
                await _explained(error)(scope, receive, send_with_headers)
        # The route's pattern, since a path is the client's own text.
        route = getattr(scope.get("route"), "path", "none")
        self._metrics.note_request(route, status, time.perf_counter() - began)
