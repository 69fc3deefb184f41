"""Lets the requests of several threads share one commit, whose cost is mostly a wait for a disk."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ppl_bandits.errors import StorageError


@dataclass(eq=False)
class _Request:
    item: Any
    thread: int
    is_done: bool = False
    result: Any = None
    error: Exception | None = None


class GroupCommit:
    """Whichever thread finds no commit under way makes the next, for all that are waiting."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[_Request] = []
        self._leader: _Request | None = None
        self._group: list[_Request] = []

    def submit[T, R](self, item: T, commit: Callable[[Callable[[], list[T]]], list[R]]) -> R:
        """The result for this item of a call of `commit`, which may be another thread's.

        That is given a function which lists the items. The later it asks, the more there are.
        """
        request = _Request(item, threading.get_ident())
        try:
            with self._changed:
                # An interrupt may have kept this thread from clearing up after its last call.
                self._withdraw(request.thread)
                self._queue.append(request)
                while self._leader is not None and not request.is_done:
                    self._changed.wait()
                if not request.is_done:
                    self._group, self._leader = [], request
            if not request.is_done:
                self._lead(commit)
        finally:
            if not request.is_done or self._leader is request:
                with self._changed:
                    self._withdraw(request.thread)
        if request.error is not None:
            raise request.error
        return request.result

    def _items(self) -> list[Any]:
        with self._changed:
            self._group, self._queue = self._group + self._queue, []
        return [request.item for request in self._group]

    def _lead(self, commit: Callable[..., list[Any]]) -> None:
        try:
            results = commit(self._items)
        except Exception as error:
            # Those that have queued meanwhile would only wait for the same error in turn.
            self._items()
            for request in self._group:
                request.error, request.is_done = error, True
        else:
            for request, result in zip(self._group, results, strict=True):
                request.result, request.is_done = result, True

    def _withdraw(self, thread: int) -> None:
        self._queue = [request for request in self._queue if request.thread != thread]
        if self._leader is None or self._leader.thread != thread:
            return
        for request in self._group:
            if not request.is_done:
                request.error = StorageError("The thread that was committing was interrupted.")
                request.is_done = True
        self._changed.notify_all()
        self._leader = None
