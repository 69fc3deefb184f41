"""JAX's threads do not survive a fork, so a forked process would wait for them for ever."""

import os

_is_used = _is_lost = False


def _after_fork() -> None:
    global _is_lost
    _is_lost = _is_used


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_if_forked() -> None:
    """Call it before using JAX."""
    global _is_used
    _is_used = True
    if _is_lost:
        raise RuntimeError(
            "This process was forked from one that had made an agent, and JAX would hang in it. "
            'Start workers with multiprocessing.get_context("spawn"), or make and load agents '
            "only after the fork."
        )
