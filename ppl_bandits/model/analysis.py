"""What tracing alone tells about a model: its latents, and which terms read the data."""

import math
from functools import partial

import jax
from numpyro import handlers

from ppl_bandits._utils._numerics import Tree
from ppl_bandits.errors import ModelError
from ppl_bandits.model import discrete, sites
from ppl_bandits.model.target import Call, Density
from ppl_bandits.model.tracing.flow import Node, flow_from, outputs_reading

PROBE_ROWS = 5


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def as_rows(row: Tree, size: int) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype), row)


def latent_shapes(call: Call, params: Tree, data: Tree) -> dict[str, jax.ShapeDtypeStruct]:
    return jax.eval_shape(lambda p, d: sites.central_latents(partial(call, p, d)), params, data)


def analyse(call: Call, params: Tree, row: Tree) -> Density:
    """Split a model into prior and likelihood, given the shapes of one row."""
    one_row = as_rows(row, 1)
    latents = latent_shapes(call, params, one_row)
    if not latents:
        raise ModelError("The model has no latent site to learn. Add one with numpyro.sample.")
    with_several = latent_shapes(call, params, as_rows(row, PROBE_ROWS))
    for name, latent in with_several.items():
        if name not in latents or latents[name].shape != latent.shape:
            raise ModelError(
                f"The latent {name!r} has an entry for each row, so it would grow with the data. "
                "Move it out of the plate over rows, or integrate it out (a Poisson with a Gamma "
                "rate for each row is a negative binomial)."
            )

    flat: set[str] = set()
    param_sites: dict[str, bool] = {}

    def terms(data: Tree, params: Tree, latents: sites.Latents) -> dict[str, jax.Array]:
        found, trace = sites.log_terms(partial(call, params, data), latents)
        flat.update(name for name in latents if not sites.can_be_drawn(trace[name]))
        for name, site in trace.items():
            if site["type"] == "param" and jax.tree.leaves(site["value"]):
                param_sites[name] = "_control_flow_done" in site
        return found

    flow, shapes = flow_from(terms, one_row, params, latents)
    reads_data = {name: bool(x.reads) for name, x in zip(sorted(shapes), flow.results, strict=True)}
    for name, is_in_scan in param_sites.items():
        # No handler reaches a param in a scan, so nothing can have replaced it.
        if is_in_scan or _is_read(name, discrete.as_written(call), params, one_row, latents):
            raise ModelError(
                f"The site {name!r} is a numpyro.param, which sampling would leave at its first "
                "value. To learn it, give it a prior with numpyro.sample, or use a random_*_module "
                "with a prior for every weight. To keep it fixed, write it as a plain constant."
            )
    for name in latents:
        if reads_data[name]:
            raise ModelError(
                f"The prior of {name!r} depends on the data. Give it constants, "
                "or pass them through arm_params."
            )
    leaves, structure = jax.tree.flatten(shapes_of(row))
    return Density(
        call=call,
        row_structure=structure,
        row_leaves=tuple(leaves),
        latent_shapes=tuple((name, latent.shape) for name, latent in latents.items()),
        likelihood_sites=frozenset(name for name, reads in reads_data.items() if reads),
        term_sites=frozenset(reads_data),
        flat_sites=frozenset(flat),
        row_work=sum(_work(node) for node in flow.behind(flow.results) if node.reads),
    )


def _work(node: Node) -> int:
    if node.operation != "dot_general":
        return node.aval.size
    ((summed, _), _), left = node.options["dimension_numbers"], node.inputs[0].aval
    return node.aval.size * math.prod(left.shape[axis] for axis in summed)


def _is_read(name: str, call: Call, *shapes: Tree) -> bool:
    """Whether a `numpyro.param` counts, as it does not once a prior or a handler replaces it."""

    def traced(value: Tree, params: Tree, data: Tree, latents: sites.Latents) -> Tree:
        def substitute(site: sites.Site) -> Tree:
            return value if site["name"] == name and site["value"] is None else None

        run = handlers.substitute(partial(call, params, data), substitute_fn=substitute)
        # The seed is for discrete latents, which are drawn here and not summed out.
        return sites.log_terms(handlers.seed(run, 0), latents)

    def outputs(*given: Tree) -> Tree:
        terms, trace = traced(*given)
        return terms, [x["value"] for x in trace.values() if x["type"] == "deterministic"]

    initial = jax.eval_shape(lambda *given: traced(None, *given)[1][name]["value"], *shapes)
    return any(jax.tree.leaves(outputs_reading(outputs, initial, *shapes)))
