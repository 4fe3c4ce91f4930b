"""Posterior draws in ArviZ's format: ``InferenceData`` up to ArviZ 0.23, a ``DataTree`` from 1."""

import math
from collections.abc import Collection, Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.common.messages import check_count, did_you_mean
from ppl.common.optional import import_extra
from ppl.infer.posterior.structure import Structure
from ppl.poutine.labels import Labels, as_texts

Group = Mapping[str, Tensor]

_GROUPS = ("posterior", "sample_stats", "posterior_predictive", "log_likelihood", "observed_data")


def chosen_groups(groups: Collection[str] | None) -> list[str]:
    """Checks a choice of groups; None is all. Those of a prior go by either name."""
    import_extra("arviz", "arviz")  # Before any long work.
    names = _GROUPS if groups is None else [groups] if isinstance(groups, str) else groups
    chosen = [name.replace("prior", "posterior") for name in names]
    if unknown := [name for name in chosen if name not in _GROUPS]:
        raise ValueError(
            f"There is no group {unknown[0]!r} to export.{did_you_mean(unknown[0], _GROUPS)} "
            f"Choose from {list(_GROUPS)}."
        )
    return chosen


def thinned(group: Group, count: int | None) -> Group:
    """About ``count`` draws in all, evenly spread over each chain."""
    if count is None or not group:
        return group
    check_count("num_samples", count, 1)
    chains, length = next(iter(group.values())).shape[:2]
    if (each := math.ceil(count / chains)) >= length:
        return group
    rows = torch.arange(each, device="cpu") * length // each
    return {name: values[:, rows] for name, values in group.items()}


def convert(groups: Mapping[str, Group], structure: Structure) -> Any:
    """Builds ArviZ's object. All groups but the observed data start with chains and draws."""
    arviz, xarray = import_extra("arviz", "arviz"), import_extra("xarray", "arviz")
    is_tree = int(arviz.__version__.partition(".")[0]) >= 1
    spelling, taken = dict[tuple[str, str], str](), {"chain", "draw"}

    def spelt(kind: str, name: str) -> str:
        """Variables and dims share one space of names, which in a tree may hold no slash."""
        if (kind, name) not in spelling:
            text = name.replace("/", "_") if is_tree else name
            while text in taken:
                text += "_"
            spelling[kind, name] = text
            taken.add(text)
        return spelling[kind, name]

    for name in sorted({name for x in groups.values() for name in x}, key=lambda x: ("/" in x, x)):
        spelt("site", name)
    datasets = {}
    for group, tensors in groups.items():
        lead = () if group == "observed_data" else ("chain", "draw")
        variables, coords = {}, dict[str, Any]()
        for name, tensor in tensors.items():
            array = tensor.detach().cpu().numpy()
            coords |= {dim: np.arange(size) for dim, size in zip(lead, array.shape, strict=False)}
            layout = Structure({}, {}) if group == "sample_stats" else structure
            axes = {
                spelt("dim", plate or f"{name}_dim_{axis}"): _coordinate(labels)
                for axis, (plate, labels) in layout.axes(name, array.shape[len(lead) :]).items()
            }
            coords |= axes
            shape = *array.shape[: len(lead)], *map(len, axes.values())
            variables[spelt("site", name)] = (*lead, *axes), array.reshape(shape)
        if variables:
            datasets[group] = xarray.Dataset(variables, coords, {"inference_library": "ppl"})
    return xarray.DataTree.from_dict(datasets) if is_tree else arviz.InferenceData(**datasets)


def _coordinate(labels: Labels) -> list[Any]:
    """Xarray takes labels of one scalar type; a tuple would become a dim."""
    is_uniform = len(set(map(type, labels))) == 1
    is_plain = is_uniform and isinstance(labels[0], str | int | float | date | timedelta)
    return list(labels) if is_plain else as_texts(labels)
