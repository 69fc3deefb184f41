"""Tells whether a model still computes what it did, though its function is the same object.

A function can read variables from outside itself, and JAX fixes their values when it traces it.
"""

import hashlib
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro

from ppl_bandits._utils._numerics import Tree, is_key
from ppl_bandits.model import sites
from ppl_bandits.model.tracing.flow import Flow, Node

_THIS_PROCESS = uuid.uuid4()


class Digest(NamedTuple):
    """A hash of the operations and constants in a trace of `call`, and how to trace it again.

    `shapes` are the leaves of its params, its data and its unconstrained latents.
    """

    call: Callable[[Tree, Tree], None]
    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    is_float64: bool
    value: bytes
    process: uuid.UUID

    @classmethod
    def of(cls, call: Callable[[Tree, Tree], None], *shapes: Tree) -> "Digest":
        leaves, structure = jax.tree.flatten(shapes)
        # Validation adds operations, and a program may turn it on and off.
        with sites.HANDLERS, numpyro.validation_enabled(False):
            jaxpr, results = jax.make_jaxpr(partial(_sites, call), return_shape=True)(*shapes)
        value = hashlib.sha256(repr((results, _described(jaxpr))).encode()).digest()
        is_float64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        return cls(call, structure, tuple(leaves), is_float64, value, _THIS_PROCESS)

    def is_current(self) -> bool:
        # Another process may trace the same model in another order.
        if self.process != _THIS_PROCESS:
            return True
        shapes = jax.tree.unflatten(self.structure, self.shapes)
        try:
            with jax.enable_x64(self.is_float64):
                return self.of(self.call, *shapes).value == self.value
        except Exception:
            return False  # It ran on these shapes before.


def _sites(call: Callable[[Tree, Tree], None], params: Tree, data: Tree, latents: Tree) -> Tree:
    # The seed is for discrete latents, which are drawn here and not summed out.
    run = numpyro.handlers.seed(partial(call, params, data), 0)
    terms, trace = sites.log_terms(run, latents)
    values = {k: x["value"] for k, x in trace.items() if x["type"] in ("sample", "deterministic")}
    return terms, values


def _described(thing: Any) -> Any:
    """A jaxpr or an operation's option, as plain data."""
    if isinstance(thing, tuple):
        return [_described(entry) for entry in thing]
    if not hasattr(thing, "consts"):
        return thing if isinstance(thing, int | float | str) else None
    flow = Flow.of(thing)
    places = {node: place for place, node in enumerate([*flow.arguments, *flow.nodes])}

    def named(node: Node) -> Any:
        return places[node] if node in places else _hashed(node.constant)

    steps = [
        (x.operation, str(x.aval), _described(tuple(x.options.values())), *map(named, x.inputs))
        for x in flow.nodes
    ]
    return steps, [named(node) for node in flow.results]


def _hashed(constant: Any) -> bytes:
    if isinstance(constant, jax.Array) and is_key(constant):
        with jax.ensure_compile_time_eval():
            constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()
