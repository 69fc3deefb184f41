"""`jax.jit` with the compiler options that suit this package's programs."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

import jax
import numpy as np

# In a rehearsal, this starts a compilation on another thread.
_SUBMIT: ContextVar[Callable[..., Any] | None] = ContextVar("submit", default=None)
_COMPILING_AHEAD = "/ppl_bandits/compiling_ahead"


@cache
def _options(runs_once: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options = {
        # XLA's library reductions are many times slower than its own on small batched arrays.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # The default is 256 bits, and a fifth slower where the processor has more.
        "xla_cpu_prefer_vector_width": 512,
        # Waking other threads for small loops costs more than it saves. Large products still do.
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        # Level 0 compiles in half the time. Levels above 1 run no faster.
        "xla_backend_optimization_level": 0 if runs_once else 1,
    }
    if jax.config.read("jax_disable_most_optimizations"):
        del options["xla_backend_optimization_level"]
    try:
        jax.jit(lambda: 0).lower().compile(compiler_options=options)
    except jax.errors.JaxRuntimeError:
        return {}  # A later XLA may not know them all.
    return options


def in_full_precision[F: Callable[..., Any]](function: F) -> F:
    """For tracing. A GPU would otherwise multiply float32 matrices with three digits."""

    @wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
            return function(*args, **kwargs)

    return traced  # type: ignore[return-value]


@cache
def jitted(function: Callable[..., Any], runs_once: bool = False, **settings: Any) -> Any:
    """Ask only when about to call it, since finding the options starts JAX's backend."""
    return jax.jit(in_full_precision(function), compiler_options=_options(runs_once), **settings)


def compiled(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Compile an outermost function, whose first argument is static unless `settings` differ."""
    if function is None:
        return partial(compiled, **settings)
    settings.setdefault("static_argnums", 0)
    return wraps(function)(lambda *args: call(jitted(function, **settings), *args))


def call(program: Any, *args: Any) -> Any:
    """The results of a `jitted` program, or zeros in their place during `compile_ahead`."""
    if (submit := _SUBMIT.get()) is None:
        return program(*args)
    lowered = program.lower(*args)
    submit(lowered.compile)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), lowered.out_info)


def compile_ahead(rehearsal: Callable[[], Any]) -> None:
    """Compile the programs that `rehearsal` calls, each while this thread traces the next.

    Only XLA runs on the other threads. If it fails, it will do so again at the real call.
    """
    began, context = time.time(), copy_context()
    with ThreadPoolExecutor() as threads:
        context.run(_SUBMIT.set, threads.submit)
        context.run(rehearsal)
    jax.monitoring.record_event_time_span(_COMPILING_AHEAD, began, time.time())


class CompilingTime:
    """The time that one thread spends tracing and compiling."""

    def __init__(self) -> None:
        self._thread, self._spans = threading.get_ident(), list[tuple[float, float]]()

    def __call__(self, event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        is_compiling = event.startswith(("/jax/core/compile", _COMPILING_AHEAD))
        if is_compiling and threading.get_ident() == self._thread:
            # A function that is traced ends after those that it calls, and includes them.
            earlier = [span for span in self._spans if span[0] < start_time]
            self._spans = [*earlier, (start_time, end_time)]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans)


@contextmanager
def compiling_time() -> Iterator[CompilingTime]:
    jax.monitoring.register_event_time_span_listener(listener := CompilingTime())
    try:
        yield listener
    finally:
        jax.monitoring.unregister_event_time_span_listener(listener)


@jax.tree_util.register_static
class Static:
    """Makes a user's object a key for compiled code: by value if it is hashable, else by id."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key, self._hash = (type(value), value), hash(value)
        except TypeError:
            self._key, self._hash = (type(value), id(value)), id(value)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        # Hashes and ids mean nothing in another process.
        return Static, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key
