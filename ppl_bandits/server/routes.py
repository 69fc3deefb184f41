"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST

from ppl_bandits.agent.agent import Agent
from ppl_bandits.server import bodies
from ppl_bandits.server.access import Tokens
from ppl_bandits.server.bodies import Asked, Constants, Reported, answer, described
from ppl_bandits.server.gate import Gate
from ppl_bandits.server.metrics import Metrics
from ppl_bandits.server.notices import Notices
from ppl_bandits.server.worker import Worker
from ppl_bandits.service import arms, page

_ABOUT = (
    "Ask for a decision, serve its arm, and report the reward under its id. Any request may be "
    'sent again, as after a 503. An error has the body `{"detail": "its cause"}`.'
)


class _Direct(APIRoute):
    """Its function takes just the request, so FastAPI need not work out arguments each time."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def app_of(agent: Agent, tokens: Tokens, metrics: Metrics, notices: Notices) -> FastAPI:
    worker = Worker(agent, metrics)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.upkeep.start()
        yield
        await asyncio.to_thread(worker.upkeep.stop)

    app = FastAPIOffline(
        title="ppl-bandits",
        version=version("ppl-bandits"),
        description=_ABOUT,
        redoc_url=None,
        lifespan=lifespan,
        # It would send a client back to whatever Host it named.
        redirect_slashes=False,
    )
    app.add_middleware(Gate, tokens=tokens, metrics=metrics)
    app.router.route_class = _Direct
    _add_for_clients(app, worker)
    app.router.route_class = APIRoute
    _add_for_operators(app, worker, metrics, notices)
    _add_for_arms(app, agent)
    if tokens.client or tokens.admin:
        schema = app.openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return app


def _add_for_clients(app: FastAPI, worker: Worker) -> None:
    @app.post("/decide", response_model=bodies.Decided, openapi_extra=described(Asked, {}))
    async def decide(request: Request) -> Response:
        """Choose an arm, or a slate of `k`. The same id and body again get the same answer."""
        asked = await bodies.read(request, Asked)
        made = await worker.decisions.submit(asked)
        found: dict[str, Any] = {"id": made.id, "arm": made.arm, "probability": made.probability}
        if asked.k is not None:
            found |= {"arms": made.arms, "probabilities": made.probabilities}
        return answer(found)

    example = {"id": "the decision's", "reward": 1}

    @app.post("/reward", response_model=bodies.Learnt, openapi_extra=described(Reported, example))
    async def reward(request: Request) -> Response:
        """Report a decision's outcome, which counts only once. An unknown id gets a 404."""
        receipt = await worker.rewards.submit(await bodies.read(request, Reported))
        return answer({"learnt": receipt.outcome == "learnt"})


def _add_for_arms(app: FastAPI, agent: Agent) -> None:
    route: dict[str, Any] = {"path": "/arms/{label:path}", "response_model": bodies.Changed}

    @app.put(**route, openapi_extra=described(Constants, {}))
    async def add_arm(label: str, request: Request) -> Response:
        """Add an arm with its constants, or bring back one that was removed."""
        if not 0 < len(label) <= bodies.MAX_TEXT:
            raise HTTPException(422, f"A label must have 1 to {bodies.MAX_TEXT} characters.")
        constants = (await bodies.read(request, Constants)).root
        arm, is_changed = await asyncio.to_thread(arms.put, agent, label, constants)
        return answer({"arm": arm, "changed": is_changed})

    @app.delete(**route)
    async def remove_arm(label: str, forget: bool = False) -> Response:
        """Stop serving an arm. Unless it is forgotten, late rewards for it are still learnt."""
        arm, is_changed = await asyncio.to_thread(arms.delete, agent, label, forget)
        return answer({"arm": arm, "changed": is_changed})


def _add_for_operators(app: FastAPI, worker: Worker, metrics: Metrics, notices: Notices) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 while this worker is warm, reaches its database and learns. It needs no token."""
        is_well = worker.upkeep.failure is None
        return answer({"status": "ok" if is_well else "unavailable"}, 200 if is_well else 503)

    @app.get("/summary")
    async def summary() -> Response:
        """The figures of the status page, with every arm."""
        found = await worker.statuses.submit(None)
        warned = [notice._asdict() for notice in notices.latest()]
        return answer(await asyncio.to_thread(found.to_dict) | {"warnings": warned})

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """The metrics of all of this command's workers, for Prometheus."""
        return Response(metrics.text(worker.waiting()), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", response_class=HTMLResponse)
    async def status_page(arm: str = "") -> Response:
        """The status page. It lists only the arms whose labels contain `arm`."""
        found = await worker.status_for_page()
        text = await asyncio.to_thread(page.html, found, notices.latest(), arm)
        return HTMLResponse(text, headers={"Content-Security-Policy": page.CONTENT_POLICY})
