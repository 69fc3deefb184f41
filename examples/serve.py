"""A bandit behind HTTP. Run it with `uvicorn serve:app --workers 2` in this folder."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator

import jax
import numpyro
import numpyro.distributions as dist
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import ppl_bandits as pb

STORAGE = os.environ.get("BANDIT_STORAGE", "banners.db")
EXPIRE_EVERY = 60


def clicks(context: dict[str, jax.Array], reward: jax.Array, levels: dict[str, int]) -> None:
    base = numpyro.sample("base", dist.Normal(-2, 1))
    effect = numpyro.sample("effect", dist.Normal(0, 0.5).expand([levels["country"]]))
    numpyro.sample("reward", dist.Bernoulli(logits=base + effect[context["country"]]), obs=reward)


agent = pb.Agent(
    clicks,
    ["red", "green", "blue"],
    categories={"country": 10},
    timeout=600,
    default_reward=0,
    floor=0.02,
    storage=STORAGE,
)
agent.warm_up({"country": None})


async def keep_expiring() -> None:
    while True:
        try:
            await asyncio.to_thread(agent.expire)
        except pb.StorageError:
            logging.exception("Nothing expired this time.")
        await asyncio.sleep(EXPIRE_EVERY)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    task = asyncio.create_task(keep_expiring())
    yield
    task.cancel()


app = FastAPI(lifespan=lifespan)


class Visitor(BaseModel):
    country: str | None = None


class Outcome(BaseModel):
    id: str
    clicked: bool


# FastAPI runs a plain function in a pool of threads, and threads may share an agent.
@app.post("/decide")
def decide(visitor: Visitor) -> dict[str, str | float]:
    return agent.decide(visitor.model_dump())._asdict()


@app.post("/reward")
def reward(outcome: Outcome) -> dict[str, bool]:
    try:
        return {"learnt": agent.report(outcome.id, outcome.clicked)}
    except ValueError as error:
        raise HTTPException(404, str(error)) from error
