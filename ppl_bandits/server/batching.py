"""Hands the requests that wait at one moment to a thread, all at once."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fastapi import HTTPException

MAX_QUEUED, _LARGEST = 1024, 64
# A request is read in one turn of the event loop, and reaches the queue in the next.
_TURNS_TO_QUEUE = 2


class Batcher[T, R]:
    """`work` gives each item's result or its error. A lone request waits for no others.

    A batch shares one commit, and one thread has no others to contend with for the interpreter.
    """

    def __init__(self, work: Callable[[list[T]], Sequence[R | Exception]]) -> None:
        self._work, self._thread = work, ThreadPoolExecutor(1)
        self._queue: list[tuple[T, asyncio.Future[R]]] = []
        self._task: asyncio.Task[None] | None = None

    async def submit(self, item: T) -> R:
        if len(self._queue) >= MAX_QUEUED:
            raise HTTPException(503, "Too many requests are waiting.")
        self._queue.append((item, future := asyncio.get_running_loop().create_future()))
        self._task = self._task or asyncio.create_task(self._drain())
        return await future

    async def _gathered(self) -> list[tuple[T, asyncio.Future[R]]]:
        """The next batch, once the event loop has dealt with all that has arrived.

        If it went on while the thread works, the two would keep handing over the interpreter.
        """
        size = -1
        while size < len(self._queue) < _LARGEST:
            size = len(self._queue)
            for _ in range(_TURNS_TO_QUEUE):
                await asyncio.sleep(0)
        batch, self._queue = self._queue[:_LARGEST], self._queue[_LARGEST:]
        return batch

    async def _drain(self) -> None:
        while batch := await self._gathered():
            items = [item for item, _ in batch]
            try:
                results = await asyncio.wrap_future(self._thread.submit(self._work, items))
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._task = None
