"""Posterior draws in ArviZ's format: ``InferenceData`` up to ArviZ 0.23, a ``DataTree`` from 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ppl import poutine
from ppl.common.optional import import_extra
from ppl.infer.posterior.structure import (
    Model,
    Redraw,
    Structure,
    WholePlates,
    trace_at,
    value_sites,
    with_discrete_posterior,
)
from ppl.infer.tracing.draws import Values, map_draws
from ppl.infer.tracing.scoring import log_density

Groups = dict[str, dict[str, Tensor]]


def to_arviz(
    model: Model | None,
    posterior: Mapping[str, Tensor],
    args: tuple = (),
    kwargs: Mapping[str, Any] | None = None,
    sample_stats: Mapping[str, Tensor] | None = None,
) -> Any:
    """Exports draws shaped ``(chains, draws, *site shape)``, with all that ``model`` adds to them.

    That is deterministic sites, enumerated ones, predictive draws, the pointwise log likelihood,
    the data, and the names and labels of plates. Without a model there are only the draws.
    """
    import_extra("arviz", "arviz")
    groups = {"posterior": dict(posterior), "sample_stats": dict(sample_stats or {})}
    if model is None:
        return convert(groups, Structure({}, {}))
    if not posterior:
        raise ValueError("There are no posterior draws to export: the model has no latent site.")
    derived, structure = _derive(WholePlates()(model), posterior, args, dict(kwargs or {}))
    return convert(groups | derived, structure)


def _derive(
    model: Model, posterior: Mapping[str, Tensor], args: tuple, kwargs: dict[str, Any]
) -> tuple[Groups, Structure]:
    lead = next(iter(posterior.values())).shape[:2]
    draws = {name: values.flatten(0, 1) for name, values in posterior.items()}
    with poutine.block():
        first = trace_at(model, {name: values[0] for name, values in draws.items()}, args, kwargs)
    structure = Structure.of(first)
    observed = structure.names("observed")
    lacks_discrete = any(name not in draws for name in structure.names("discrete"))

    def run(draw: Values) -> Values:
        complete = with_discrete_posterior(model, draw) if lacks_discrete else model
        sites = value_sites(trace_at(complete, draw, args, kwargs))
        latents = {name: sites[name]["value"] for name in structure.names("latent", "discrete")}
        result = {f"posterior/{name}": value for name, value in latents.items()}
        result |= {f"posterior/{n}": sites[n]["value"] for n in structure.names("deterministic")}
        for name in observed or structure.names("factor"):
            result[f"log_likelihood/{name}"] = log_density(sites[name])
        if observed:
            again = trace_at(Redraw()(model), latents, args, kwargs).nodes
            result |= {f"posterior_predictive/{name}": again[name]["value"] for name in observed}
        return result

    with poutine.block():
        stacked = map_draws(run, draws, lead.numel(), label="exporting")
    groups: Groups = {"observed_data": {name: first.nodes[name]["value"] for name in observed}}
    for key, values in stacked.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = values.unflatten(0, lead)
    return groups, structure


def convert(groups: Groups, structure: Structure) -> Any:
    """Builds ArviZ's object. All groups but the observed data start with chains and draws."""
    arviz, xarray = import_extra("arviz", "arviz"), import_extra("xarray", "arviz")
    taken = {"chain", "draw", *(name for group in groups.values() for name in group)}
    datasets = {}
    for group, tensors in groups.items():
        lead = () if group == "observed_data" else ("chain", "draw")
        variables, coords = {}, dict[str, Any]()
        for name, tensor in tensors.items():
            array = tensor.detach().cpu().numpy()
            coords |= {dim: np.arange(size) for dim, size in zip(lead, array.shape, strict=False)}
            site = None if group == "sample_stats" else structure.sites.get(name)
            dims, padding = [], []
            for axis, size in enumerate(array.shape[len(lead) :]):
                plate = site.plates[axis] if site and axis < len(site.plates) else None
                if plate is None and size == 1 and site and any(site.plates[:axis]):
                    padding.append(len(lead) + axis)  # The room left for another plate.
                elif plate is None or structure.plates[plate].size != size:
                    dims.append(f"{name}_dim_{axis}")
                    coords[dims[-1]] = np.arange(size)
                else:
                    dims.append(f"{plate}_" if plate in taken else plate)
                    coords[dims[-1]] = _coordinate(structure.labels(plate) or range(size))
            variables[name] = (*lead, *dims), array.squeeze(tuple(padding))
        if variables:
            datasets[group] = xarray.Dataset(variables, coords, {"inference_library": "ppl"})
    if int(arviz.__version__.partition(".")[0]) >= 1:
        return xarray.DataTree.from_dict(datasets)
    return arviz.InferenceData(**datasets)


def _coordinate(labels: Any) -> list[Any]:
    """Xarray takes labels of one scalar type; a tuple would become a dim."""
    kinds = set(map(type, labels))
    return list(labels) if len(kinds) == 1 and kinds != {tuple} else list(map(str, labels))
